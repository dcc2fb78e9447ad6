package cli

import (
	"context"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// hostOptions are the flags that describe this machine.
type hostOptions struct {
	stateDir, kernel, cloudHypervisor string
	alwaysBoot                        bool
	spares                            int
	upstreamCA, upstreamProxy         string
	noProxy, registryMirrors          []string
}

// A localHost does what the commands that take --nomad do without it. Only on Linux does
// hostOptions.open return one.
type localHost interface {
	ListSnapshots(namespace string) ([]control.SnapshotSummary, error)
	ListAllSnapshots() ([]control.SnapshotSummary, error)
	PublicKey() (record.PublicKey, error)

	client(policyPath string) *client.Client
	// verboseClient shows pulls and set-ups on standard error.
	verboseClient(rules *policy.Policy) *client.Client
	forkClient(policyPath string, original client.Info) (*client.Client, error)
	decide(ctx context.Context, policyPath string, request policy.Request) (plan.Plan, error)
	batchBackend(rules *policy.Policy, request policy.Request) batch.Backend
	// runAttached runs a sandbox to its end, passing our standard streams and signals on.
	runAttached(ctx context.Context, o *runOptions, request policy.Request) error
}

func stateDirFlag(flags *pflag.FlagSet, dir *string) {
	flags.StringVar(dir, "state-dir", defaultStateDir, "keep sandboxes and images in `DIR`")
}

func (o *hostOptions) declareMachine(flags *pflag.FlagSet) {
	stateDirFlag(flags, &o.stateDir)
	flags.StringVar(&o.kernel, "kernel", "", "boot guests from the kernel at `PATH` (default: $PADDOCK_KERNEL, or the one that comes with Paddock)")
	flags.StringVar(&o.cloudHypervisor, "cloud-hypervisor", "", "use the Cloud Hypervisor at `PATH` (default: $PADDOCK_CLOUD_HYPERVISOR, or on PATH)")
	flags.BoolVar(&o.alwaysBoot, "always-boot", false, "boot every VM, instead of restoring it from the boot cache")
}

// declareSpares is for commands that start many sandboxes.
func (o *hostOptions) declareSpares(flags *pflag.FlagSet) {
	flags.IntVar(&o.spares, "spares", defaultSpares, "keep up to `N` supervisors prepared for the next sandboxes")
}

func (o *hostOptions) declareProxy(flags *pflag.FlagSet) {
	flags.StringVar(&o.upstreamProxy, "upstream-proxy", "", "connect through the HTTP proxy at `URL`")
	flags.StringSliceVar(&o.noProxy, "no-proxy", nil, "connect to `HOST` directly, despite --upstream-proxy")
}

func (o *hostOptions) declareUpstreamCA(flags *pflag.FlagSet) {
	flags.StringVar(&o.upstreamCA, "upstream-ca", "", "also trust the authorities in the PEM `FILE`")
}

func (o *hostOptions) declareRegistry(flags *pflag.FlagSet) {
	o.declareUpstreamCA(flags)
	flags.StringArrayVar(&o.registryMirrors, "registry-mirror", nil, "ask a mirror first for a registry's images, as `REGISTRY=MIRROR`")
}
