package cli

import (
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/nodeinit"
	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func nodeCommand() *cobra.Command {
	var o nodeinit.Options
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Set up this Nomad client for Paddock, and check it",
		Long: `Install Cloud Hypervisor, write Nomad's plugin block and a starter policy, check Vault's
address and CA, and start a sandbox. Files that exist are kept, so it is safe to run again.
The exit status is 0 if the node is ready, and 1 if no isolation that its policy permits works.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			out := cmd.OutOrStdout()
			result, err := nodeinit.Run(ctx, o, func(f doctor.Finding) { printFinding(out, f) })
			if err != nil {
				return err
			}
			if len(result.Working) == 0 {
				fmt.Fprintln(out, "\nThe files are in place, but no isolation that the policy permits works here.\n"+
					"Fix what failed above, or add one that `paddock doctor` passes to `isolation` in the policy.\n"+
					"Then run this command again.")
				return exitStatus(exitNo)
			}
			printNextSteps(out, result)
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.CloudHypervisor, "cloud-hypervisor", "", "install this `FILE`, instead of downloading the pinned release")
	flags.StringVar(&o.VaultAddress, "vault-addr", "", "the `URL` of Vault (default: $VAULT_ADDR)")
	flags.StringVar(&o.VaultCACert, "vault-ca-cert", "", "a PEM `FILE` with which the node verifies Vault (default: $VAULT_CACERT)")
	flags.StringSliceVar(&o.Isolations, "isolation", nil, "have the starter policy permit isolation `NAME`; repeatable (default: cloud-hypervisor)")
	flags.StringVar(&o.Policy, "policy", "", "the `PATH` of the node's policy (default: "+nodeinit.DefaultPolicy+")")
	flags.StringVar(&o.StateDir, "state-dir", "", "keep sandboxes and images in `DIR` (default: "+sandbox.DefaultStateDir+")")
	flags.StringVar(&o.Kernel, "kernel", "", "boot guests from the kernel at `PATH` (default: $PADDOCK_KERNEL, or Paddock's own)")
	flags.StringVar(&o.NomadConfig, "nomad-config", nodeinit.DefaultNomadConfig, "the `DIR` of the Nomad agent's configuration")
	flags.StringVar(&o.PluginDir, "plugin-dir", "", "the `DIR` for Nomad's plugins, if it has none (default: "+nodeinit.DefaultPluginDir+")")
	flags.StringVar(&o.BinDir, "bin-dir", nodeinit.DefaultBinDir, "install Cloud Hypervisor in `DIR`")
	return group("node", "Prepare a Nomad client", cmd)
}

func printNextSteps(out io.Writer, result nodeinit.Node) {
	fmt.Fprintf(out, "\nThis node can run sandboxes under %s. Next:\n", result.Working[0])
	fmt.Fprintln(out, "  - Load the plugin: sudo systemctl restart nomad")
	fmt.Fprintln(out, "  - See that the driver is healthy: nomad node status -self -verbose")
	fmt.Fprintln(out, "  - Once for each namespace, let its users reach records after Nomad has collected their allocations:")
	fmt.Fprintln(out, "    nomad job run -namespace NAMESPACE /usr/share/doc/paddock/jobs/records.nomad.hcl")
	if result.Policy == "" {
		return
	}
	fmt.Fprintf(out, "  - Add the namespaces, hosts and credentials that jobs may use to %s\n", result.Policy)
	if result.VaultAddress != "" {
		fmt.Fprintln(out, "  - Once the policy has credentials, make their roles in Vault: paddock vault init --help")
	}
}

func printFinding(out io.Writer, f doctor.Finding) {
	const columns = "%-5s %-17s %s\n"
	for i, line := range strings.Split(printable.Lines(f.Detail), "\n") {
		if i > 0 {
			f.Status, f.Subject = "", ""
		}
		fmt.Fprintf(out, columns, f.Status, f.Subject, line)
	}
}

func keyCommand() *cobra.Command {
	var host sandbox.Host
	cmd := &cobra.Command{
		Use:   "key",
		Short: "Print the public key of this machine's seals",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			key, err := host.Key()
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), key.Public())
			return err
		},
	}
	stateDirFlag(cmd.Flags(), &host.StateDir)
	return cmd
}
