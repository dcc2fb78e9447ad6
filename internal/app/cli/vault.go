package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/vault"
)

func vaultCommand() *cobra.Command {
	var (
		policyPath, nomadAddress, nomadCA string
		nodes, databaseRoles              []string
		config                            vault.Config
		apply                             bool
	)
	cmd := &cobra.Command{
		Use:   "init --policy FILE --nomad-addr URL --node CIDR... [--apply]",
		Short: "Print or write the Vault set-up that a policy needs",
		Long: `Print, as a shell script, the JWT mount that a policy needs, and for each profile a role
and a policy that grants its secrets and no more. With --apply, write them to the Vault that
VAULT_ADDR and VAULT_TOKEN name. Run it again whenever the policy's credentials change.

Each role that issues users for PostgreSQL gets statements that revoke a user whatever it has
done, unless it has its own. --database-role writes such a role whole.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if policyPath == "" {
				return errors.New("add --policy with the nodes' policy file or directory")
			}
			rules, err := policy.Load(policyPath)
			if err != nil {
				return err
			}
			cluster, err := describeCluster(nomadAddress, nomadCA, nodes)
			if err != nil {
				return err
			}
			setup, err := vault.NewSetup(cmd.Context(), config, cluster, rules.VaultRoles())
			if err != nil {
				return err
			}
			if err := addDatabaseRoles(setup, rules, databaseRoles); err != nil {
				return fmt.Errorf("--database-role: %w", err)
			}
			if !apply {
				_, err := fmt.Fprint(cmd.OutOrStdout(), setup.Script())
				return err
			}
			if err := setup.Apply(cmd.Context()); err != nil {
				return err
			}
			for _, role := range rules.VaultRoles() {
				fmt.Fprintf(cmd.OutOrStdout(), "Wrote role %s, for namespaces %s\n", role.Name, strings.Join(role.Namespaces, ", "))
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&policyPath, "policy", "", "the nodes' policy `FILE` or directory")
	flags.StringVar(&nomadAddress, "nomad-addr", os.Getenv("NOMAD_ADDR"), "the `URL` at which Vault reaches Nomad")
	flags.StringVar(&nomadCA, "nomad-ca", os.Getenv("NOMAD_CACERT"), "a PEM `FILE` with which Vault verifies Nomad")
	flags.StringSliceVar(&nodes, "node", nil, "a `CIDR` or address from which nodes reach Vault; repeatable")
	flags.StringVar(&config.Mount, "mount", "jwt-paddock", "the `PATH` of the JWT auth method")
	flags.StringArrayVar(&databaseRoles, "database-role", nil, "a role for PostgreSQL to write, as `PATH=CONNECTION:GROUP`; repeatable")
	flags.BoolVar(&apply, "apply", false, "write to Vault instead of printing")
	return group("vault", "Prepare Vault", cmd)
}

func addDatabaseRoles(setup *vault.Setup, rules *policy.Policy, flags []string) error {
	roles := make([]vault.DatabaseRole, len(flags))
	for i, text := range flags {
		var err error
		roles[i], err = vault.ParseDatabaseRole(text)
		if err != nil {
			return err
		}
	}
	return setup.AddDatabaseRoles(rules.VaultRoles(), roles)
}

func describeCluster(address, caFile string, nodes []string) (cluster vault.Cluster, err error) {
	nomad, err := url.Parse(address)
	if err != nil || nomad.Host == "" || nomad.User != nil || nomad.Scheme != "https" && nomad.Scheme != "http" {
		return cluster, errors.New("add --nomad-addr with the URL at which Vault reaches Nomad, such as https://nomad.example:4646")
	}
	cluster.JWKSURL = nomad.JoinPath(".well-known/jwks.json").String()
	if caFile != "" {
		file, err := os.ReadFile(caFile)
		if err != nil {
			return cluster, fmt.Errorf("--nomad-ca: %w", err)
		}
		cluster.JWKSCA = string(pemcert.Only(file))
		if cluster.JWKSCA == "" {
			return cluster, fmt.Errorf("--nomad-ca: %s holds no PEM certificate", caFile)
		}
	}

	if len(nodes) == 0 {
		return cluster, errors.New("add --node with the nodes' addresses: an author can copy a task's identity, and this keeps it from working elsewhere")
	}
	for _, node := range nodes {
		node = strings.TrimSpace(node)
		prefix, err := netip.ParsePrefix(node)
		if addr, addrErr := netip.ParseAddr(node); addrErr == nil {
			prefix, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return cluster, fmt.Errorf("--node: %q is not an address or a range, such as 10.0.0.0/24", node)
		}
		cluster.Nodes = append(cluster.Nodes, prefix.Masked())
	}
	return cluster, nil
}
