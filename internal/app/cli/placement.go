package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
)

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
