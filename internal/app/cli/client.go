package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
)

const nomadUsage = "use the Nomad cluster that the NOMAD_* variables name, and not this machine"

// openClient returns a client of the Nomad cluster or of this machine, which the caller closes.
func openClient(onNomad bool, where placementOptions, o hostOptions, policyPath string) (*client.Client, error) {
	placement, err := where.parse(onNomad)
	if err != nil {
		return nil, err
	}
	if onNomad {
		return client.Nomad(placement)
	}
	host, err := o.open()
	if err != nil {
		return nil, err
	}
	return host.client(policyPath), nil
}

// clientOptions are the flags of commands that act on existing sandboxes.
type clientOptions struct {
	host      hostOptions
	nomad     bool
	namespace string
	// placement is declared only by commands that start sandboxes.
	placement placementOptions
}

func (o *clientOptions) declare(flags *pflag.FlagSet) {
	stateDirFlag(flags, &o.host.stateDir)
	flags.BoolVar(&o.nomad, "nomad", false, nomadUsage)
	flags.StringVar(&o.namespace, "namespace", "", "look only in the namespace `NAME` (default: with --nomad, $NOMAD_NAMESPACE; or else all)")
}

func (o *clientOptions) open() (*client.Client, error) {
	return openClient(o.nomad, o.placement, o.host, "")
}

// searchNamespace returns the namespace to look in, or nothing for all.
func (o *clientOptions) searchNamespace() string {
	if o.nomad {
		return cmp.Or(o.namespace, os.Getenv("NOMAD_NAMESPACE"))
	}
	return o.namespace
}

// use runs work on the sandbox that an argument names. It is safe for concurrent use.
func (o *clientOptions) use(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	c, err := o.open()
	if err != nil {
		return err
	}
	defer c.Close()
	box, err := c.Find(ctx, o.searchNamespace(), ref)
	if errors.Is(err, client.ErrNotFound) && !o.nomad {
		return fmt.Errorf("there is no sandbox %s in %s; for an allocation, add --nomad", ref, o.host.stateDir)
	}
	if err != nil {
		return err
	}
	return work(box)
}

// startOptions are the flags of commands that start sandboxes through a client: run's, and those for Nomad.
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

// open returns a client, which the caller closes, and the request that the flags describe.
// It refuses the flags that the client would ignore.
func (o *startOptions) open(flags *pflag.FlagSet, argv []string) (c *client.Client, request policy.Request, err error) {
	for _, name := range []string{"record", "publish"} {
		if flags.Changed(name) {
			return nil, request, fmt.Errorf("--%s is only for `paddock run`", name)
		}
	}
	if o.nomad {
		if err := refuseOperatorFlags(flags); err != nil {
			return nil, request, err
		}
		if !flags.Changed("namespace") {
			o.request.Namespace = cmp.Or(os.Getenv("NOMAD_NAMESPACE"), o.request.Namespace)
		}
	}
	if _, err := policy.Load(o.policyPath); err != nil {
		return nil, request, err
	}
	c, err = openClient(o.nomad, o.placement, o.host, o.policyPath)
	if err != nil {
		return nil, request, err
	}
	request, err = o.toRequest(flags, argv)
	if err != nil {
		c.Close()
		return nil, request, err
	}
	return c, request, nil
}

func refuseOperatorFlags(flags *pflag.FlagSet) error {
	for _, name := range []string{"policy", "allow-private", "upstream-ca", "upstream-proxy", "no-proxy", "registry-mirror", "state-dir", "kernel", "cloud-hypervisor", "always-boot", "spares"} {
		if flags.Changed(name) {
			return fmt.Errorf("--%s cannot go with --nomad: the nodes' own settings and policy govern", name)
		}
	}
	return nil
}

// placementOptions are the flags of commands that submit jobs to Nomad.
type placementOptions struct {
	nodePool    string
	constraints []string
}

func (o *placementOptions) declare(flags *pflag.FlagSet) {
	flags.StringVar(&o.nodePool, "node-pool", "", "with --nomad, run in the node pool `NAME`")
	flags.StringArrayVar(&o.constraints, "constraint", nil, "with --nomad, run only on nodes that meet `CONSTRAINT`, such as '${meta.rack} = r1'")
}

func (o *placementOptions) parse(onNomad bool) (client.Placement, error) {
	placement := client.Placement{NodePool: o.nodePool}
	for _, text := range o.constraints {
		constraint, err := client.ParseConstraint(text)
		if err != nil {
			return client.Placement{}, fmt.Errorf("--constraint %q: %w", text, err)
		}
		placement.Constraints = append(placement.Constraints, constraint)
	}
	if !onNomad && !placement.IsZero() {
		return client.Placement{}, errors.New("--node-pool and --constraint need --nomad")
	}
	return placement, nil
}
