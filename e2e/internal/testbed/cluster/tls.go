package cluster

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	nomad "github.com/hashicorp/nomad/api"
)

// issueCertificates has Nomad make an authority, and a certificate for each of its roles.
func (n *Nomad) issueCertificates(ctx context.Context) error {
	for _, args := range []string{"ca create", "cert create -server", "cert create -client", "cert create -cli"} {
		cmd := exec.CommandContext(ctx, "nomad", strings.Fields("tls "+args)...)
		cmd.Dir = n.Dir
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("nomad tls %s: %w: %s", args, err, output)
		}
	}
	return nil
}

// TLS names the files that a caller needs of a Nomad with [Options.TLS].
func (n *Nomad) TLS() *nomad.TLSConfig {
	return &nomad.TLSConfig{
		CACert:     filepath.Join(n.Dir, "nomad-agent-ca.pem"),
		ClientCert: filepath.Join(n.Dir, "global-cli-nomad.pem"),
		ClientKey:  filepath.Join(n.Dir, "global-cli-nomad-key.pem"),
	}
}

// connect returns a client of the agent at an address.
func (n *Nomad) connect(address string) (*nomad.Client, error) {
	if !n.options.TLS {
		return nomad.NewClient(&nomad.Config{Address: address})
	}
	return nomad.NewClient(&nomad.Config{Address: strings.Replace(address, "http:", "https:", 1), TLSConfig: n.TLS()})
}
