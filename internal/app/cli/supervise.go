package cli

import (
	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor"
)

// superviseCommand is how Paddock starts each sandbox's supervisor.
func superviseCommand() *cobra.Command {
	return &cobra.Command{
		Use: sandbox.SuperviseCommand, Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error { return supervisor.Main(sandbox.Dir(args[0])) },
	}
}
