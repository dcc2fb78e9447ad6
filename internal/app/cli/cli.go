// Package cli is the paddock command line: flags and printing. The work is done by the
// packages that it calls.
//
// What needs sandboxes on this machine is in the files that end in _linux.go. The rest
// reaches it only through [localHost], and so also builds for macOS.
package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/version"
)

// The exit statuses of every command but run, agent and exec, which pass on their workload's.
const (
	exitNo    = 1 // the answer is no
	exitError = 2 // there is no answer
)

// An exitStatus is the error of a command that has printed its own message.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// Main runs the command that args name, and returns the status to exit with.
func Main(args []string) int {
	heap.RelaxGC()
	root := &cobra.Command{
		Use:           "paddock",
		Short:         "Run AI agents in microVMs, with allowlists, brokered credentials, limits and an audit log",
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(runCommand())
	if len(args) == 0 || args[0] != "run" { // declaring the others' flags would delay each sandbox by a millisecond
		addOtherCommands(root)
	}
	addCompletions(root)
	root.SetArgs(withNomadSpelling(args))

	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	say(err.Error())
	if slices.Contains([]string{"paddock run", "paddock agent", "paddock exec"}, cmd.CommandPath()) {
		return record.ExitFailure
	}
	return exitError
}

func addOtherCommands(root *cobra.Command) {
	audit, snapshot := auditCommand(), snapshotCommand()
	root.AddCommand(
		agentCommand(), lsCommand(), logsCommand(), execCommand(), cpCommand(), forwardCommand(), stopCommand(),
		decideCommand("approve", "Let a waiting request through"), decideCommand("deny", "Refuse a waiting request"),
		quarantineCommand(), releaseCommand(), revokeCommand(), holdsCommand(), requestsCommand(), grantCommand(), refuseCommand(), drainCommand(),
		snapshot, forkCommand(), pauseCommand(), resumeCommand(), resetCommand(),
		diffCommand(), verifyCommand(), applyCommand(), recoverCommand(), audit, reportCommand(),
		buildCommand(), imageCommand(), batchCommand(), serveCommand(), consoleCommand(), mcpCommand(),
		policyCommand(), admitCommand(), vaultCommand(), versionCommand(),
	)
	addLocalCommands(root, audit, snapshot)
}

// group returns a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print Paddock's version", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "paddock version", version.Version)
		},
	}
}
