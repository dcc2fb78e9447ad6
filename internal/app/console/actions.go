package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// stopGrace is how long a command has to obey its stop signal.
const stopGrace = 10 * time.Second

// A notice tells a viewer what came of an action.
type notice struct {
	Text   string
	Failed bool
	// Command is for the viewer to run, and Link to open.
	Command, Link string
}

func runYourself(command string) notice {
	return notice{Text: "Nothing is done yet. This takes your signature, so run it where your SSH key is:", Command: command}
}

// commandFor returns the line that runs a paddock command on a sandbox.
func commandFor(box client.Info, command string, args ...string) string {
	argv := []string{"paddock", command}
	if box.Node != "" {
		argv = append(argv, "--nomad", "--namespace", box.Namespace)
	}
	return printable.Shell(slices.Concat(argv, []string{box.Ref()}, args))
}

// canOrder reports whether the console can give orders for the viewer. On this machine they need no key.
func (v *viewer) canOrder() bool { return !v.onNomad || v.keyFile != "" }

func (v *viewer) withKey(use func(ssh.Signer) error) error {
	if !v.onNomad {
		return use(nil)
	}
	return client.WithSigner(v.keyFile, use)
}

func (v *viewer) signInTo(ctx context.Context, box *client.Sandbox) error {
	return v.withKey(func(key ssh.Signer) error { return box.SignIn(ctx, key) })
}

// asOperatorIfNeeded repeats work that is denied, after signing in. So the SSH agent is asked only when it must be.
func (v *viewer) asOperatorIfNeeded(ctx context.Context, box *client.Sandbox, work func() error) error {
	err := work()
	if !errors.Is(err, wire.Denied) || !v.canOrder() {
		return err
	}
	if signInErr := v.signInTo(ctx, box); signInErr != nil {
		return errors.Join(err, signInErr)
	}
	return work()
}

// change runs work on a sandbox, and has the next view show its effect.
func (v *viewer) change(box client.Info, work func(*client.Sandbox) error) error {
	defer v.forget(box.Ref())
	return v.use(box, work)
}

func (v *viewer) forget(ref string) {
	for _, key := range []string{"listing", "holds", "report " + ref} {
		v.answers.remove(key)
	}
}

func parseOrder(r *request) (order control.Order, err error) {
	order = control.Order{Kind: control.OrderKind(r.FormValue("kind")), Reason: r.FormValue("reason")}
	for entry := range strings.FieldsSeq(r.FormValue("host")) {
		host, err := plan.ParseDestination(entry)
		if err != nil {
			return order, err
		}
		order.Hosts = append(order.Hosts, host)
	}
	switch order.Kind {
	case control.OrderQuarantine:
		return order, nil
	case control.OrderRevoke:
		order.Credentials = strings.Fields(r.FormValue("credential"))
	case control.OrderGrant:
		order.For, err = plan.ParseDuration(cmp.Or(r.FormValue("for"), plan.FormatDuration(control.DefaultGrant)))
	case control.OrderRefuse:
	default:
		return order, fmt.Errorf("%.100q is no order", order.Kind)
	}
	if len(order.Hosts)+len(order.Credentials) == 0 {
		return order, fmt.Errorf("say what to %s", order.Kind)
	}
	return order, err
}

func giveOrder(r *request) (notice, error) {
	order, err := parseOrder(r)
	if err != nil {
		return notice{}, err
	}
	box, err := r.find(r.Context(), r.FormValue("ref"))
	if err != nil {
		return notice{}, err
	}
	if !r.canOrder() {
		return runYourself(printable.Shell(box.Command(order))), nil
	}
	done := notice{Text: fmt.Sprintf("%s: %s", box.Name, order)}
	defer r.forget(box.Ref())
	err = r.withKey(func(key ssh.Signer) error {
		errs, spreadErr := r.client.Give(r.Context(), []*client.Sandbox{r.client.Sandbox(box.Info)}, order, key)
		if spreadErr != nil {
			return fmt.Errorf("%s is in force, but %w", done.Text, spreadErr)
		}
		return errs[0]
	})
	return done, err
}

// release takes a hold's ID, since its sandbox may have ended.
func release(r *request) (notice, error) {
	ctx, id, ref := r.Context(), r.FormValue("hold"), ""
	isMeant := func(h control.Hold) bool { return h.Hold == id }
	holds := func(ctx context.Context) ([]client.Hold, error) { return r.client.Holds(ctx, r.namespace) }
	for _, box := range r.listing(ctx).Sandboxes {
		if slices.ContainsFunc(box.Holds, isMeant) {
			ref, holds = box.Ref(), r.client.Sandbox(box.Info).Holds
		}
	}
	found, err := holds(ctx)
	i := slices.IndexFunc(found, func(h client.Hold) bool { return isMeant(h.Hold) })
	if i < 0 {
		return notice{}, errors.Join(errors.New("there is no such hold: it may have been released"), err)
	}
	hold := found[i]
	if !r.canOrder() {
		return runYourself(printable.Shell([]string{"paddock", "release", "--nomad", "--namespace", hold.Namespace, id})), nil
	}
	defer r.forget(ref)
	err = r.withKey(func(key ssh.Signer) error { return r.client.Release(ctx, hold, "", key) })
	return notice{Text: "Release of " + hold.String()}, err
}

func changeState(r *request) (notice, error) {
	ctx, command := r.Context(), r.FormValue("command")
	found, err := r.find(ctx, r.FormValue("ref"))
	if err != nil {
		return notice{}, err
	}
	err = r.change(found.Info, func(box *client.Sandbox) error {
		if command == "stop" {
			return box.Stop(ctx, stopGrace)
		}
		if r.canOrder() { // so that the record has the operator's name
			_ = r.signInTo(ctx, box) // an author needs no key, and anybody else is refused below
		}
		switch command {
		case "pause":
			return box.Pause(ctx, false)
		case "resume":
			return box.Resume(ctx)
		}
		return fmt.Errorf("%.100q is no command", command)
	})
	switch {
	case !errors.Is(err, wire.Denied):
	case command == "stop" && r.onNomad:
		return notice{Command: printable.Shell([]string{"nomad", "alloc", "stop", "-namespace", found.Namespace, found.ID})},
			fmt.Errorf("%w. With alloc-lifecycle, Nomad can stop its allocation", err)
	case !r.canOrder():
		return notice{Command: commandFor(found.Info, command)}, err
	}
	return notice{Text: found.Name + ": " + command}, err
}

// decide signs for the request whose ID is a digest of all that the viewer was shown.
func decide(r *request) (notice, error) {
	id, verdict := r.FormValue("request"), r.FormValue("verdict")
	found, err := r.find(r.Context(), r.FormValue("ref"))
	switch {
	case err != nil:
		return notice{}, err
	case verdict != "approve" && verdict != "deny":
		return notice{}, fmt.Errorf("%.100q is no decision", verdict)
	case !slices.ContainsFunc(found.Approvals, func(a control.ApprovalRequest) bool { return a.ID() == id }):
		return notice{}, control.NotWaiting(id)
	case r.keyFile == "":
		return runYourself(commandFor(found.Info, verdict, id) + " --key ~/.ssh/id_ed25519"), nil
	}
	var decided control.ApprovalRequest
	err = r.change(found.Info, func(box *client.Sandbox) (err error) {
		decided, err = box.SignDecision(r.Context(), id, verdict == "approve", r.keyFile)
		return err
	})
	return notice{Text: fmt.Sprintf("%s: %s %s", found.Name, verdict, decided.URL)}, err
}
