package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	defaultStateDir = sandbox.DefaultStateDir
	defaultSpares   = sandbox.DefaultSpares
)

func addLocalCommands(root, audit, snapshot *cobra.Command) {
	root.AddCommand(nodeCommand(), doctorCommand(), gcCommand(), volumeCommand())
	audit.AddCommand(keyCommand())
	snapshot.AddCommand(snapshotCreateCommand(), snapshotInspectCommand(), snapshotPushCommand())
}

// host checks the flags, and returns the machine that they describe.
func (o hostOptions) host() (sandbox.Host, error) {
	if _, err := image.ParseMirrors(o.registryMirrors...); err != nil {
		return sandbox.Host{}, fmt.Errorf("--registry-mirror: %w", err)
	}
	return sandbox.Host{
		StateDir: o.stateDir, Kernel: o.kernel, CloudHypervisor: o.cloudHypervisor, AlwaysBoot: o.alwaysBoot,
		UpstreamCA: o.upstreamCA, UpstreamProxy: o.upstreamProxy, NoProxy: o.noProxy, RegistryMirrors: o.registryMirrors,
	}, nil
}

func (o hostOptions) open() (localHost, error) {
	host, err := o.host()
	if err != nil {
		return nil, err
	}
	spares, err := sandbox.NewSpares(o.spares)
	if err != nil {
		return nil, fmt.Errorf("--spares: %w", err)
	}
	return linuxHost{host, spares}, nil
}

type linuxHost struct {
	sandbox.Host
	spares *sandbox.Spares
}

func (h linuxHost) client(policyPath string) *client.Client {
	n := node.Local(h.Host, policyPath)
	n.Spares = h.spares
	return local.OnNode(n, node.Options{})
}

func (h linuxHost) verboseClient(rules *policy.Policy) *client.Client {
	var progress pullProgress
	return local.OnNode(h.nodeWith(rules), node.Options{
		Progress: progress.show, Say: progress.say, SetupOutput: os.Stderr,
		BeforeSpawn: func(*sandbox.Config) (sandbox.Stdio, error) {
			progress.clear()
			return sandbox.Stdio{}, nil
		},
	})
}

func (h linuxHost) nodeWith(rules *policy.Policy) node.Node {
	return node.Node{Host: h.Host, Spares: h.spares, Policy: func() (*policy.Policy, error) { return rules, nil }}
}

func (h linuxHost) forkClient(policyPath string, original client.Info) (*client.Client, error) {
	return local.ForForks(h.StateDir, policyPath, original)
}

func (h linuxHost) decide(ctx context.Context, policyPath string, request policy.Request) (plan.Plan, error) {
	return node.Local(h.Host, policyPath).DecideHere(ctx, request)
}

func (h linuxHost) batchBackend(rules *policy.Policy, request policy.Request) batch.Backend {
	return batch.Local{Node: h.nodeWith(rules), Request: request, Warn: warnOfCleanup}
}
