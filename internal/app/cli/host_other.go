//go:build !linux

package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
)

const (
	defaultStateDir = ""
	defaultSpares   = 0
)

func (hostOptions) open() (localHost, error) {
	return nil, errors.New("sandboxes run only on Linux: add --nomad to use a Nomad cluster")
}

// addLocalCommands gives each command that exists only on Linux an error that says so.
func addLocalCommands(root, audit, snapshot *cobra.Command) {
	add := func(parent *cobra.Command, names ...string) {
		for _, name := range names {
			parent.AddCommand(&cobra.Command{
				Use: name, Hidden: true, DisableFlagParsing: true,
				RunE: func(cmd *cobra.Command, _ []string) error {
					return fmt.Errorf("`%s` works only on a Linux node: run it there. From here, use the commands that take --nomad", cmd.CommandPath())
				},
			})
		}
	}
	add(root, "node", "doctor", "gc", "volume")
	add(audit, "key")
	add(snapshot, "create", "inspect", "push")
}
