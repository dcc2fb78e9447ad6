// Package cli is the paddock command line.
package cli

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/internal/sys/version"
)

// Statuses of every command but run and exec, which must keep clear of their workloads'.
const (
	exitNo    = 1 // the answer is no
	exitError = 2 // there is no answer
)

// An exitStatus ends a command that has said all it has to.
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
	run, exec := runCommand(), execCommand()
	root.AddCommand(run, auditCommand(), reportCommand(), policyCommand(), doctorCommand(), gcCommand(), versionCommand(),
		admitCommand(), serveCommand(), approveCommand(), denyCommand(), vaultCommand(), superviseCommand())
	root.AddCommand(batchCommand(), nodeCommand())
	root.AddCommand(lsCommand(), exec, cpCommand(), forwardCommand(), stopCommand(), mcpCommand())
	root.AddCommand(snapshotCommand(), volumeCommand(), forkCommand(), pauseCommand(), resumeCommand(), resetCommand())
	root.AddCommand(applyCommand(), patchCommand(), verifierCommand())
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
	if cmd == run || cmd == exec {
		return record.ExitFailure
	}
	return exitError
}

// say writes Paddock's own words. They often quote what is not Paddock's own.
func say(message string) { fmt.Fprintln(os.Stderr, "paddock:", printable.Lines(message)) }

// group returns a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}

func stateDirFlag(flags *pflag.FlagSet, host *sandbox.Host) {
	flags.StringVar(&host.StateDir, "state-dir", sandbox.DefaultStateDir, "keep sandboxes and images in `DIR`")
}

func machineFlags(flags *pflag.FlagSet, host *sandbox.Host) {
	stateDirFlag(flags, host)
	flags.StringVar(&host.Kernel, "kernel", "", "boot guests from the kernel at `PATH` (default: $PADDOCK_KERNEL, or the one that comes with Paddock)")
	flags.StringVar(&host.CloudHypervisor, "cloud-hypervisor", "", "use the Cloud Hypervisor at `PATH` (default: $PADDOCK_CLOUD_HYPERVISOR, or on PATH)")
	flags.BoolVar(&host.AlwaysBoot, "always-boot", false, "boot every VM, instead of restoring it from a template")
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print Paddock's version", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), "paddock version", version.Version)
		},
	}
}
