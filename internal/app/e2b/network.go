package e2b

import (
	"context"
	"net/http"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A networkUpdate replaces all that a caller has asked of a sandbox's egress.
type networkUpdate struct {
	AllowOut []string     `json:"allowOut"`
	DenyOut  []string     `json:"denyOut"`
	Internet *bool        `json:"allow_internet_access"`
	Rules    networkRules `json:"rules"`
}

// errNetworkOfPaused keeps a sandbox from coming back from its snapshot with the network that it had before.
var errNetworkOfPaused = errorf(http.StatusConflict, "the sandbox is paused: connect to it before you change its network")

func (s *Server) updateNetwork(c *call) error {
	var req networkUpdate
	if err := decode(c.body, &req); err != nil {
		return err
	}
	update := func(box *sandbox) error { return s.setNetwork(c.Context(), c.key, box, req) }
	if err := s.use(c.Context(), c.key, c.PathValue("id"), update, func(*savedSandbox) error { return errNetworkOfPaused }); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

// setNetwork also stores the update among the sandbox's options, for its forks and for when it is resumed from a snapshot.
func (s *Server) setNetwork(ctx context.Context, key *apikey.Key, box *sandbox, req networkUpdate) error {
	d, err := box.Describe(ctx)
	if err != nil {
		return err
	}
	if d.Status == control.Paused {
		return errNetworkOfPaused
	}
	updated := *box
	only := &updated.Restrictions
	only.Internet, only.Network.AllowOut, only.Network.DenyOut, only.Network.Rules = req.Internet, req.AllowOut, req.DenyOut, req.Rules
	if plan.Size(len(updated.encode())) > maxOptions {
		return invalid("the network, metadata and envVars together take more than the limit of %s", maxOptions)
	}
	if _, err := s.specFor(key, updated.options); err != nil { // which holds it to the template
		return err
	}
	if err := s.checkSecretsExist(ctx, key, req.Rules); err != nil {
		return err
	}
	network, err := only.network(d.Plan.Egress.Standby)
	if err != nil {
		return invalid("%v", err)
	}

	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := s.setHeaders(ctx, key, box.Sandbox, req.Rules); err != nil { // first, since the supervisor may refuse them
		return err
	}
	if err := box.SetNetwork(ctx, network); err != nil {
		return err
	}
	if _, err := box.Amend(ctx, control.Amendment{Labels: map[string]string{labelOptions: updated.encode()}}); err != nil {
		return err
	}
	s.index.add(&updated)
	return nil
}

// closesNetwork reports whether nothing is to be open but what allowOut lists.
func (only restrictions) closesNetwork() bool {
	return isFalse(only.Internet) || len(only.Network.AllowOut) > 0 || slices.ContainsFunc(only.Network.DenyOut, isEverything)
}

// denied returns the entries of denyOut that closesNetwork does not stand for.
func (only restrictions) denied() []string {
	return slices.DeleteFunc(slices.Clone(only.Network.DenyOut), isEverything)
}

// network returns the restrictions for a running sandbox, which has some of its template's hosts on standby.
func (only restrictions) network(standby []plan.Destination) (n plan.Network, err error) {
	n.Restricted, n.Allow = only.closesNetwork(), standby
	if n.Restricted {
		n.Allow, err = policy.ParseDestinations("allowOut", only.Network.AllowOut)
		if err != nil {
			return n, err
		}
	}
	n.Deny, err = policy.ParseDestinations("denyOut", only.denied())
	return n, err
}

// refreshed returns the sandbox with its options as they are now, since another server may have changed its network.
func (s *sandbox) refreshed(ctx context.Context) (*sandbox, error) {
	d, err := s.Describe(ctx)
	if err != nil {
		return nil, err
	}
	if now := fromLabels(s.Sandbox, d.Labels); now != nil {
		return now, nil
	}
	return s, nil
}
