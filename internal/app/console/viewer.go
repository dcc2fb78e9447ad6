package console

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const maxViewers = 256

var (
	errNotSignedIn = wire.Denied.Errorf("sign in with the link that `paddock console` printed, which changes at each start")
	errGone        = wire.NotFound.Errorf("the sandbox has ended, or you cannot see it")
	errBusy        = errors.New("too many are signing in; try again in a moment")
)

// A viewer is one person's authority. No answer that was got with it is shown to another.
type viewer struct {
	name, secret string
	client       *client.Client
	onNomad      bool
	namespace    string
	keys         []record.PublicKey
	answers      expiring[*answer]

	// Only the owner has these.
	keyFile string
	batches func() []string
}

// viewers signs people in.
type viewers struct {
	config  Config
	owner   *viewer
	byToken expiring[*viewer]
	// newTokens bounds the questions to Nomad that strangers can cause.
	newTokens *rate.Limiter
}

func newViewers(config Config) *viewers {
	vs := &viewers{config: config, newTokens: rate.NewLimiter(10, 20)}
	if o := config.Owner; o != nil {
		vs.owner = vs.newViewer("owner", o.Secret, o.Client)
		vs.owner.keyFile = o.KeyFile
		vs.owner.batches = func() []string { return slices.Concat(batch.Recent(), o.Batches) }
	}
	return vs
}

func (vs *viewers) newViewer(name, secret string, c *client.Client) *viewer {
	c.Watch(context.Background()) // a watch that is not read ends by itself
	return &viewer{name: name, secret: secret, client: c, onNomad: vs.config.OnNomad, namespace: vs.config.Namespace, keys: vs.config.Keys}
}

// signIn returns the viewer who has a secret. The error is [wire.Denied] if there is none.
func (vs *viewers) signIn(ctx context.Context, secret string) (*viewer, error) {
	switch {
	case secret == "":
		return nil, errNotSignedIn
	case vs.owner != nil && subtle.ConstantTimeCompare([]byte(secret), []byte(vs.owner.secret)) == 1:
		return vs.owner, nil
	case !vs.config.OnNomad:
		return nil, errNotSignedIn
	}
	if v, ok := vs.byToken.get(secret); ok {
		_, err := cached(ctx, v, "token", v.client.TokenName)
		return v, err
	}
	c, err := client.NomadAs(secret)
	if err != nil {
		return nil, err
	}
	if !vs.newTokens.Allow() {
		return nil, errBusy
	}
	name, err := c.TokenName(ctx)
	if err != nil {
		return nil, err
	}
	return vs.byToken.add(secret, vs.newViewer(name, secret, c), 10*time.Minute, maxViewers), nil
}

// whileSignedIn returns a context that ends when the viewer's token does. Nomad itself checks a
// token only as a stream opens.
func (vs *viewers) whileSignedIn(ctx context.Context, v *viewer) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		for tick := time.Tick(2 * minRest); ; {
			select {
			case <-ctx.Done():
				return
			case <-tick:
			}
			if _, err := vs.signIn(ctx, v.secret); errors.Is(err, wire.Denied) {
				return
			}
		}
	}()
	return ctx, cancel
}

// A listing is the sandboxes that a viewer can see.
type listing struct {
	client.Overview
	// err is why the listing failed, in whole or in part.
	err error
}

func (v *viewer) listing(ctx context.Context) listing {
	view, err := cached(ctx, v, "listing", func(ctx context.Context) (client.Overview, error) { return v.client.Overview(ctx, v.namespace) })
	return listing{view, err}
}

// problem says what the listing lacks, if anything.
func (l listing) problem() error {
	var silent, uncounted int
	for _, box := range l.Sandboxes {
		if box.Status == control.Unknown {
			silent++
		} else if box.Uncounted {
			uncounted++
		}
	}
	problems := []error{l.err, l.Gaps.Err()}
	if silent > 0 {
		problems = append(problems, fmt.Errorf("%d of the sandboxes did not answer, so the totals and the inbox leave them out", silent))
	}
	if uncounted > 0 {
		problems = append(problems, fmt.Errorf("the totals leave out the tokens and denials of %d of the sandboxes: on Nomad, those take the records job and a token that may read it", uncounted))
	}
	return errors.Join(problems...)
}

// isPartial reports whether a sandbox or a request may be missing from the listing.
func (l listing) isPartial() bool {
	return l.err != nil || slices.ContainsFunc(l.Sandboxes, func(box client.Status) bool { return box.Status == control.Unknown })
}

// isCounted reports whether a sandbox's tokens and denials are known.
func isCounted(box client.Status) bool { return !box.Uncounted && box.Status != control.Unknown }

// find returns the sandbox that has a [client.Info.Ref].
func (v *viewer) find(ctx context.Context, ref string) (client.Status, error) {
	all := v.listing(ctx)
	for _, box := range all.Sandboxes {
		if box.Ref() == ref {
			return box, nil
		}
	}
	if all.err != nil {
		return client.Status{}, all.err
	}
	return client.Status{}, errGone
}

// use runs work on a sandbox, over a connection that ends with it.
func (v *viewer) use(box client.Info, work func(*client.Sandbox) error) error {
	c := v.client.Separate()
	defer c.Close()
	return work(c.Sandbox(box))
}
