// Package nodeinit sets up a Nomad client for Paddock, and checks the result.
//
// It only adds files. What is there already is checked and kept, so a second run
// changes nothing.
package nodeinit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// The places that a node uses unless it is told otherwise.
const (
	DefaultNomadConfig = "/etc/nomad.d"
	DefaultPolicy      = "/etc/paddock/policy.d"
	DefaultPluginDir   = "/usr/lib/paddock/plugins"
	DefaultBinDir      = "/usr/local/bin"
)

// Options are what the operator asked for. Each may be empty.
type Options struct {
	// NomadConfig is the directory of the Nomad agent's configuration.
	NomadConfig string
	// PluginDir becomes Nomad's plugin directory, if it has none in use.
	PluginDir string
	// CloudHypervisor is a file to install in BinDir, in place of the pinned download.
	CloudHypervisor, BinDir string
	// Isolations are those that a starter policy permits.
	Isolations []string

	// These are settings of the plugin block.
	Policy, StateDir, Kernel, VaultAddress, VaultCACert string
}

// A Node is the outcome of [Run].
type Node struct {
	// Policy is the path of its policy, and VaultAddress that of its Vault, if it has them.
	Policy, VaultAddress string
	// Working lists the isolations that its policy permits and that ran a sandbox.
	Working []plan.Isolation
}

// Run writes what the node lacks, and starts a sandbox under each isolation that its
// policy permits. It reports each step. After an error, it has removed what it wrote.
func Run(ctx context.Context, o Options, report func(doctor.Finding)) (Node, error) {
	if os.Geteuid() != 0 {
		return Node{}, errors.New("setting up a node needs root; run it with sudo")
	}
	s := &setup{Options: o}
	if err := s.install(ctx); err != nil {
		if undoErr := s.files.undo(); undoErr != nil {
			return Node{}, errors.Join(err, undoErr)
		}
		return Node{}, fmt.Errorf("%w\nNothing was changed", err)
	}
	for _, finding := range s.findings {
		report(finding)
	}
	working := doctor.Examine(ctx, s.host, s.permitted, report)
	return Node{Policy: s.plugin[keyPolicy], VaultAddress: s.plugin[keyVaultAddress], Working: working}, nil
}

// A setup is one run's state.
type setup struct {
	Options
	nomad     nomadConfig  // as it was before the run
	plugin    settings     // as Nomad will give them to the plugin
	host      sandbox.Host // as the plugin will make it of them
	permitted []plan.Isolation
	files     newFiles
	findings  []doctor.Finding // held back, since an error undoes what they describe
}

func (s *setup) note(status doctor.Status, subject, format string, args ...any) {
	s.findings = append(s.findings, doctor.Finding{Status: status, Subject: subject, Detail: fmt.Sprintf(format, args...)})
}

// install writes the plugin block last, so that Nomad never finds one without the rest.
func (s *setup) install(ctx context.Context) error {
	if err := s.readSettings(); err != nil {
		return err
	}
	if err := s.checkVault(ctx); err != nil {
		return fmt.Errorf("check Vault: %w", err)
	}
	if err := s.installPolicy(); err != nil {
		return fmt.Errorf("set up the policy: %w", err)
	}
	if err := s.installVMM(ctx); err != nil {
		return fmt.Errorf("install Cloud Hypervisor: %w", err)
	}
	if err := s.installPlugin(); err != nil {
		return fmt.Errorf("configure Nomad: %w", err)
	}
	return nil
}

// readSettings takes the plugin's settings from Nomad's configuration if that has any,
// and otherwise from the options.
func (s *setup) readSettings() error {
	s.NomadConfig = cmp.Or(s.NomadConfig, DefaultNomadConfig)
	s.BinDir = cmp.Or(s.BinDir, DefaultBinDir)
	nomad, err := readNomadConfig(s.NomadConfig)
	if err != nil {
		return fmt.Errorf("read Nomad's configuration: %w", err)
	}
	s.nomad = nomad
	if !nomad.isClient {
		s.note(doctor.Warn, "Nomad", "no file in %s has client { enabled = true }, and only a client runs tasks", s.NomadConfig)
	}
	if s.nomad.pluginFile == "" {
		s.Policy = cmp.Or(s.Policy, DefaultPolicy)
		s.VaultAddress = cmp.Or(s.VaultAddress, os.Getenv("VAULT_ADDR"))
		if s.VaultAddress != "" {
			s.VaultCACert = cmp.Or(s.VaultCACert, os.Getenv("VAULT_CACERT"))
		}
		// Nomad's service does not have this shell's variables.
		s.Kernel = cmp.Or(s.Kernel, os.Getenv("PADDOCK_KERNEL"))
	}
	for _, path := range []*string{&s.PluginDir, &s.BinDir, &s.Policy, &s.StateDir, &s.Kernel, &s.VaultCACert} {
		if *path == "" {
			continue
		}
		*path, err = filepath.Abs(*path)
		if err != nil {
			return fmt.Errorf("make a path absolute: %w", err)
		}
	}
	s.plugin = settings{
		keyPolicy: s.Policy, keyStateDir: s.StateDir, keyKernel: s.Kernel,
		keyVaultAddress: s.VaultAddress, keyVaultCACert: s.VaultCACert,
	}
	if s.nomad.pluginFile == "" {
		if s.VaultAddress != "" { // `paddock vault init` makes its roles in this namespace
			s.plugin["vault.namespace"] = os.Getenv("VAULT_NAMESPACE")
		}
		return nil
	}
	s.host, err = s.nomad.host()
	if err != nil {
		return err
	}
	asked := s.plugin
	s.plugin = s.nomad.plugin
	return s.nomad.checkAgrees(asked)
}

func (s *setup) checkVault(ctx context.Context) error {
	config := s.plugin.vault()
	switch {
	case config.Address == "" && config.CACert != "":
		return errors.New("there is a CA certificate but no address; add --vault-addr")
	case config.Address == "":
		s.note(doctor.Warn, "Vault", "none is configured, so tasks cannot use secrets that are kept there")
		return nil
	}
	if err := vault.Check(ctx, config); err != nil {
		return err
	}
	s.note(doctor.OK, "Vault", "%s answers, and is unsealed", config.Address)
	return nil
}
