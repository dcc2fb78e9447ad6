package service

import (
	"cmp"
	"fmt"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/vault"
)

// A Config is the body of the Nomad agent's `plugin "paddock" { config { ... } }`.
type Config struct {
	Policy          string            `hcl:"policy,optional"`
	StateDir        string            `hcl:"state_dir,optional"`
	UpstreamCA      string            `hcl:"upstream_ca,optional"`
	UpstreamProxy   string            `hcl:"upstream_proxy,optional"`
	NoProxy         []string          `hcl:"no_proxy,optional"`
	RegistryMirrors []string          `hcl:"registry_mirrors,optional"`
	Kernel          string            `hcl:"kernel,optional"`
	CloudHypervisor string            `hcl:"cloud_hypervisor,optional"`
	AlwaysBoot      bool              `hcl:"always_boot,optional"`
	Spares          *int              `hcl:"spares,optional"`
	Vault           *vault.Config     `hcl:"vault,block"`
	Records         *recordsConfig    `hcl:"records,block"`
	Cache           *node.CacheConfig `hcl:"cache,block"`
	Sharing         *sharingConfig    `hcl:"sharing,block"`
}

type sharingConfig struct {
	Repository string `hcl:"repository"`
	KeyFile    string `hcl:"key_file"`
}

// host checks the settings, and returns those that concern the machine.
func (c Config) host() (sandbox.Host, error) {
	v, sharing := c.vault(), sandbox.Sharing(*cmp.Or(c.Sharing, new(sharingConfig)))
	for setting, path := range map[string]string{
		"policy": c.Policy, "state_dir": c.StateDir, "upstream_ca": c.UpstreamCA,
		"kernel": c.Kernel, "cloud_hypervisor": c.CloudHypervisor, "vault.ca_cert": v.CACert,
		"vault.client_cert": v.ClientCert, "vault.client_key": v.ClientKey, "sharing.key_file": sharing.KeyFile,
	} {
		if err := checkAbsolute(setting, path); err != nil {
			return sandbox.Host{}, err
		}
	}
	if _, err := image.ParseMirrors(c.RegistryMirrors...); err != nil {
		return sandbox.Host{}, fmt.Errorf("registry_mirrors: %w", err)
	}
	caches, err := cmp.Or(c.Cache, new(node.CacheConfig)).Parse()
	if err != nil {
		return sandbox.Host{}, fmt.Errorf("cache: %w", err)
	}
	host := sandbox.Host{
		StateDir:        cmp.Or(c.StateDir, sandbox.DefaultStateDir),
		UpstreamCA:      c.UpstreamCA,
		UpstreamProxy:   c.UpstreamProxy,
		NoProxy:         c.NoProxy,
		RegistryMirrors: c.RegistryMirrors,
		Kernel:          c.Kernel,
		CloudHypervisor: c.CloudHypervisor,
		AlwaysBoot:      c.AlwaysBoot,
		Caches:          caches,
		Sharing:         sharing,
	}
	_, err = host.Registry()
	return host, err
}

func (c Config) vault() vault.Config { return *cmp.Or(c.Vault, new(vault.Config)) }

func checkAbsolute(setting, path string) error {
	if path != "" && !filepath.IsAbs(path) {
		return fmt.Errorf("%s must be an absolute path, not %q", setting, path)
	}
	return nil
}
