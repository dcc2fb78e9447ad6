package driver

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"reflect"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/health"
	"github.com/paddock-sandbox/paddock/internal/node/policysource"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// config is the body of the agent's `plugin "paddock" { config { ... } }`.
type config struct {
	Policy          string            `hcl:"policy,optional"`
	StateDir        string            `hcl:"state_dir,optional"`
	UpstreamCA      string            `hcl:"upstream_ca,optional"`
	UpstreamProxy   string            `hcl:"upstream_proxy,optional"`
	NoProxy         []string          `hcl:"no_proxy,optional"`
	RegistryMirrors []string          `hcl:"registry_mirrors,optional"`
	Kernel          string            `hcl:"kernel,optional"`
	CloudHypervisor string            `hcl:"cloud_hypervisor,optional"`
	AlwaysBoot      bool              `hcl:"always_boot,optional"`
	Vault           *vaultConfig      `hcl:"vault,block"`
	Records         *recordsConfig    `hcl:"records,block"`
	Cache           *node.CacheConfig `hcl:"cache,block"`
}

type vaultConfig struct {
	Address   string `hcl:"address,optional"`
	Mount     string `hcl:"mount,optional"`
	Namespace string `hcl:"namespace,optional"`
	CACert    string `hcl:"ca_cert,optional"`

	ClientCert    string `hcl:"client_cert,optional"`
	ClientKey     string `hcl:"client_key,optional"`
	TLSServerName string `hcl:"tls_server_name,optional"`
}

// nodeSettings is the machine as the operator and Nomad describe it. It never changes.
type nodeSettings struct {
	node.Node
	health  *health.Monitor
	records *records
	policy  *policysource.Source
	vault   vault.Config // without an identity
	coreMHz float64      // zero if Nomad has not said
}

func (*driver) ConfigSchema(context.Context, *pb.ConfigSchemaRequest) (*pb.ConfigSchemaResponse, error) {
	return &pb.ConfigSchemaResponse{Spec: schemaOf(reflect.TypeFor[config]())}, nil
}

func (*driver) TaskConfigSchema(context.Context, *pb.TaskConfigSchemaRequest) (*pb.TaskConfigSchemaResponse, error) {
	return &pb.TaskConfigSchemaResponse{Spec: schemaOf(reflect.TypeFor[policy.Spec]())}, nil
}

// SetConfig has no effects on the host, because an agent that is starting calls
// it in throwaway processes too. An error stops the agent, so what may be mended
// while it runs, such as the policy, is left to Fingerprint.
func (d *driver) SetConfig(_ context.Context, req *pb.SetConfigRequest) (*pb.SetConfigResponse, error) {
	c, err := decode[config](req.GetMsgpackConfig())
	if err != nil {
		return nil, fmt.Errorf("read the plugin's config: %w", err)
	}
	v := cmp.Or(c.Vault, new(vaultConfig))
	for setting, path := range map[string]string{
		"policy": c.Policy, "state_dir": c.StateDir, "upstream_ca": c.UpstreamCA,
		"kernel": c.Kernel, "cloud_hypervisor": c.CloudHypervisor, "vault.ca_cert": v.CACert,
		"vault.client_cert": v.ClientCert, "vault.client_key": v.ClientKey,
	} {
		if err := checkAbsolute(setting, path); err != nil {
			return nil, err
		}
	}
	if _, err := image.ParseMirrors(c.RegistryMirrors...); err != nil {
		return nil, fmt.Errorf("registry_mirrors: %w", err)
	}
	n := &nodeSettings{
		Node: node.Node{Quota: &d.quota, Forbidden: d.agent.endpoints, Host: sandbox.Host{
			StateDir:        cmp.Or(c.StateDir, sandbox.DefaultStateDir),
			UpstreamCA:      c.UpstreamCA,
			UpstreamProxy:   c.UpstreamProxy,
			NoProxy:         c.NoProxy,
			RegistryMirrors: c.RegistryMirrors,
			Kernel:          c.Kernel,
			CloudHypervisor: c.CloudHypervisor,
			AlwaysBoot:      c.AlwaysBoot,
		}},
		vault: vault.Config{
			Address: v.Address, Mount: v.Mount, Namespace: v.Namespace,
			CACert: v.CACert, ClientCert: v.ClientCert, ClientKey: v.ClientKey, TLSServerName: v.TLSServerName,
		},
		coreMHz: coreMHz(req.GetNomadConfig().GetDriver().GetTopology()),
	}
	if n.Host.Caches, err = cmp.Or(c.Cache, new(node.CacheConfig)).Parse(); err != nil {
		return nil, fmt.Errorf("cache: %w", err)
	}
	n.health = health.NewMonitor(n.Host, func(isolation plan.Isolation, err error) {
		d.log.Error("a trial sandbox failed", "isolation", isolation, "error", err)
	})
	n.policy = policysource.NewDurable(c.Policy, filepath.Join(n.Host.StateDir, policyBackup))
	if n.records, err = newRecords(*cmp.Or(c.Records, new(recordsConfig)), n.Host, d.log); err != nil {
		return nil, err
	}
	n.Policy = n.rules
	d.node.Store(n)
	return &pb.SetConfigResponse{}, nil
}

// coreMHz returns what the scheduler counts as one core: the node's total, spread evenly.
func coreMHz(topology *pb.Topology) float64 {
	var total uint64
	for _, core := range topology.GetCores() {
		total += cmp.Or(core.GetBaseSpeed(), core.GetMaxSpeed(), core.GetGuessSpeed())
	}
	return float64(cmp.Or(topology.GetOverrideTotalCompute(), total)) / float64(max(1, len(topology.GetCores())))
}
