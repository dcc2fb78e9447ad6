package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

const nomadUsage = "use the Nomad cluster that the NOMAD_* variables name, and not this machine"

// fleetOptions are the flags of commands that act on sandboxes that exist.
type fleetOptions struct {
	host  sandbox.Host
	nomad bool
	// namespace is empty for all.
	namespace string
	// placement is declared only by commands that start sandboxes.
	placement placementOptions
}

func (o *fleetOptions) declare(flags *pflag.FlagSet) {
	stateDirFlag(flags, &o.host)
	flags.BoolVar(&o.nomad, "nomad", false, nomadUsage)
	flags.StringVar(&o.namespace, "namespace", "", "look only in the namespace `NAME` (default: with --nomad, $NOMAD_NAMESPACE; or else all)")
}

func (o *fleetOptions) open() (*client.Client, error) {
	placement, err := o.placement.parse(o.nomad)
	if err != nil {
		return nil, err
	}
	if !o.nomad {
		return local.New(o.host, preparer(o.host, "")), nil
	}
	o.namespace = cmp.Or(o.namespace, os.Getenv("NOMAD_NAMESPACE"))
	return client.Nomad(placement)
}

// find returns the sandbox that an argument names, and its fleet, which the caller closes.
func (o *fleetOptions) find(ctx context.Context, ref string) (*client.Client, *client.Sandbox, error) {
	f, err := o.open()
	if err != nil {
		return nil, nil, err
	}
	box, err := f.Find(ctx, o.namespace, ref)
	if errors.Is(err, client.ErrNotFound) && !o.nomad {
		err = fmt.Errorf("there is no sandbox %s in %s; for an allocation, add --nomad", ref, o.host.StateDir)
	}
	return f, box, err
}

// startOptions are the flags of commands that start sandboxes in a fleet: run's, and those for Nomad.
type startOptions struct {
	runOptions
	nomad     bool
	placement placementOptions
}

func (o *startOptions) declare(flags *pflag.FlagSet) {
	o.runOptions.declare(flags)
	o.placement.declare(flags)
	flags.BoolVar(&o.nomad, "nomad", false, nomadUsage)
}

// open refuses the flags that the fleet would not heed.
func (o *startOptions) open(flags *pflag.FlagSet) (*client.Client, error) {
	for _, name := range []string{"record", "publish"} {
		if flags.Changed(name) {
			return nil, fmt.Errorf("--%s is only for `paddock run`", name)
		}
	}
	placement, err := o.placement.parse(o.nomad)
	if err != nil {
		return nil, err
	}
	if !o.nomad {
		if _, err := policy.Load(o.policyPath); err != nil {
			return nil, err
		}
		return local.New(o.host, preparer(o.host, o.policyPath)), nil
	}
	if err := refuseOperatorFlags(flags); err != nil {
		return nil, err
	}
	if !flags.Changed("namespace") {
		o.request.Namespace = cmp.Or(os.Getenv("NOMAD_NAMESPACE"), o.request.Namespace)
	}
	return client.Nomad(placement)
}

func refuseOperatorFlags(flags *pflag.FlagSet) error {
	for _, name := range []string{"policy", "allow-private", "upstream-ca", "upstream-proxy", "no-proxy", "registry-mirror", "state-dir", "kernel", "cloud-hypervisor", "always-boot"} {
		if flags.Changed(name) {
			return fmt.Errorf("--%s cannot go with --nomad: the nodes' own settings and policy govern", name)
		}
	}
	return nil
}

// preparer reads the policy for each sandbox, so that an edit needs no restart.
func preparer(host sandbox.Host, policyPath string) local.Preparer {
	return func(ctx context.Context, request policy.Request) (config sandbox.Config, err error) {
		if config.Plan, err = node.Local(host, policyPath).Decide(ctx, request); err != nil {
			return config, err
		}
		return config, checkIsolation(host, config.Plan.Isolation)
	}
}
