package cluster

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"text/template"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// serverAddress is where Nomad's server listens, and clientAddress its client.
	serverAddress = "http://127.0.0.1:4646"
	clientAddress = "http://127.0.0.1:14646"

	// ServerRPC is where clients reach the server.
	ServerRPC = "127.0.0.1:4647"

	// CoreMHz is what a job's resources must ask for to get one core.
	CoreMHz = 10000

	// NoKernel is the guest kernel of a node that is to boot no VM. Nothing is there.
	NoKernel = "/only-namespace-is-under-test"
)

var (
	//go:embed nomad.hcl.tmpl
	configSource string
	configs      = template.Must(template.New("").Parse(configSource))
)

// Paths say where a Nomad keeps things.
type Paths struct {
	Dir      string // for configuration, plugins, logs and the server's data
	DataDir  string // the client's
	StateDir string // Paddock's
	Policy   string // Paddock's policy directory
}

// ConfigDir returns the directory of the files that [Options.SetUp] gives the client.
func (p Paths) ConfigDir() string { return filepath.Join(p.Dir, "nomad.d") }

// A Nomad is a server and a client, which keep their state on disk. The client's
// only driver is the paddock under test, which trusts the testbed's authority and
// uses its Vault.
type Nomad struct {
	*nomad.Client // calls the client agent
	Paths

	options        Options
	certDir        string           // the server's directory
	name           string           // of the client
	machine        *testbed.Machine // the client's, if it is not the testbed itself
	server, client *daemon
	newCgroups     []string // which did not exist before the client
}

// startNomad returns once the client can run Paddock tasks.
func startNomad(ctx context.Context, paths Paths, options Options) (_ *Nomad, err error) {
	n := &Nomad{Paths: paths, options: options, certDir: paths.Dir, newCgroups: missingCgroups()}
	address, isServer := clientAddress, options.Nodes > 0 || options.NoClient
	if isServer {
		address = serverAddress
	}
	if options.Nodes > 0 {
		if err := testbed.OpenHub(); err != nil {
			return nil, err
		}
	}
	if options.TLS {
		if err := n.issueCertificates(ctx); err != nil {
			return nil, err
		}
	}
	n.Client, err = n.connect(address)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(n.installPlugin(), n.installNoNetwork()); err != nil {
		return nil, err
	}
	n.server, err = n.startAgent(ctx, "server", n.hasSigningKey)
	if err != nil {
		return nil, err
	}
	if err := n.bootstrapACLs(); err != nil {
		return nil, errors.Join(err, n.close())
	}
	if isServer {
		return n, nil
	}
	if options.SetUp != nil {
		if err := options.SetUp(paths); err != nil {
			return nil, errors.Join(err, n.close())
		}
	}
	if err := n.StartClient(ctx); err != nil {
		return nil, errors.Join(err, n.close())
	}
	return n, nil
}

func (n *Nomad) bootstrapACLs() error {
	if !n.options.ACLs {
		return nil
	}
	server, err := n.Server()
	if err != nil {
		return err
	}
	token, _, err := server.ACLTokens().Bootstrap(nil)
	if err == nil {
		n.SetSecretID(token.SecretID)
	}
	return err
}

// Server returns a client of the server, which answers while the client agent is down.
func (n *Nomad) Server() (*nomad.Client, error) { return n.connect(serverAddress) }

// RestartServer kills the server, and starts it again with its state.
func (n *Nomad) RestartServer(ctx context.Context) (err error) {
	n.server.stop(syscall.SIGKILL)
	n.server, err = n.startAgent(ctx, "server", n.hasSigningKey)
	return err
}

// ServerPID returns the process ID of the server.
func (n *Nomad) ServerPID() int { return n.server.cmd.Process.Pid }

func (n *Nomad) plugin() string { return filepath.Join(n.Dir, "plugins", "paddock") }

func (n *Nomad) installPlugin() error {
	binary, err := testbed.Binary()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(n.plugin()), 0o755); err != nil {
		return err
	}
	return os.Symlink(binary, n.plugin())
}

// startAgent starts the "server" or the "client".
func (n *Nomad) startAgent(ctx context.Context, role string, ready func() error) (*daemon, error) {
	bind, addr, hub := n.options.listen(), "127.0.0.1", "127.0.0.1"
	if n.options.Nodes > 0 {
		hub = testbed.Hub
	}
	if n.machine != nil {
		addr = n.machine.Addr.String()
	}
	var config bytes.Buffer
	err := configs.ExecuteTemplate(&config, role, struct {
		Paths
		Options
		Kernel                                          string
		TotalMHz                                        int
		Grace                                           time.Duration
		Role, Name, Bind, Addr, Hub, CA, Vault, CertDir string
	}{n.Paths, n.options, n.kernel(), CoreMHz * runtime.NumCPU(), testbed.Scale(5 * time.Second), role, n.name, bind, addr, hub, testbed.CAFile, "http://" + hub + ":8200", n.certDir})
	if err != nil {
		return nil, err
	}
	base := filepath.Join(n.Dir, role)
	if err := os.WriteFile(base+".hcl", config.Bytes(), 0o600); err != nil {
		return nil, err
	}
	args := []string{"agent", "-config", base + ".hcl"}
	if role == "client" && n.options.SetUp != nil {
		args = append(args, "-config", n.ConfigDir())
	}
	return startDaemon(ctx, n.machine, base+".log", ready, "nomad", args...)
}

// hasSigningKey is the last thing to become true of a new server. A client that
// comes sooner is refused, and waits up to half a minute to try again.
func (n *Nomad) hasSigningKey() error {
	server, err := n.Server()
	if err != nil {
		return err
	}
	defer server.Close()
	reply, err := server.Raw().Response("/.well-known/jwks.json", nil)
	if err != nil {
		return err
	}
	defer reply.Close()
	var set struct{ Keys []any }
	if err := json.NewDecoder(reply).Decode(&set); err != nil || len(set.Keys) == 0 {
		return errors.New("the server has no signing key yet")
	}
	return nil
}

// StartClient starts the client again after StopClient, and waits until it can run tasks.
func (n *Nomad) StartClient(ctx context.Context) error {
	client, err := n.startAgent(ctx, "client", n.ready)
	if err == nil {
		n.client = client
	}
	return err
}

func (n *Nomad) ready() error {
	node, err := n.Node()
	if err != nil {
		return err
	}
	if driver := node.Drivers["paddock"]; node.Status != nomad.NodeStatusReady || driver == nil {
		return fmt.Errorf("the node is %s", node.Status)
	} else if !driver.Healthy {
		return fmt.Errorf("the driver is unhealthy: %s", driver.HealthDescription)
	} else if probing := driver.Attributes["driver.paddock.probing"]; probing != "" && probing != "none" { // a test would meet the probe's sandbox
		return fmt.Errorf("the driver is still probing: %s", driver.HealthDescription)
	}
	return nil
}

// kernel returns NoKernel if only namespace is under test and the policy permits that, so
// that the node boots no VM to probe it. Otherwise it returns nothing, for the default.
func (n *Nomad) kernel() string {
	if os.Getenv("PADDOCK_TEST_ISOLATIONS") != string(plan.Namespace) {
		return ""
	}
	rules, err := policy.Load(n.Policy)
	if err != nil || !slices.Contains(rules.PermittedIsolations(), plan.Namespace) {
		return ""
	}
	return NoKernel
}

// Node returns the client's node.
func (n *Nomad) Node() (*nomad.Node, error) {
	nodes, _, err := n.Nodes().List(nil)
	nodes = slices.DeleteFunc(nodes, func(node *nomad.NodeListStub) bool { return n.name != "" && node.Name != n.name })
	if err != nil {
		return nil, err
	} else if len(nodes) == 0 {
		return nil, errors.New("the node has not registered")
	}
	node, _, err := n.Nodes().Info(nodes[0].ID, nil)
	return node, err
}

// StopClient ends the client with a signal. Its tasks go on.
func (n *Nomad) StopClient(sig syscall.Signal) { n.client.stop(sig) }

// Log returns the end of the client's log.
func (n *Nomad) Log() string { return n.client.tail() }

// KillPlugin returns when Nomad has started another. Nomad fails an allocation that arrives before that.
func (n *Nomad) KillPlugin(ctx context.Context) error {
	old, err := n.PluginPID()
	if err != nil {
		return err
	}
	if err := syscall.Kill(old, syscall.SIGKILL); err != nil {
		return err
	}
	return testbed.Await(ctx, patience, func() error {
		pid, err := n.PluginPID()
		if pid == old {
			return errors.New("the plugin has not died")
		}
		return err
	})
}

// PluginPID returns the process ID of the driver plugin.
func (n *Nomad) PluginPID() (int, error) {
	all, err := testbed.Processes()
	for _, p := range all {
		if p.Command == n.plugin() {
			return p.PID, nil
		}
	}
	return 0, errors.Join(errors.New("the plugin is not running"), err)
}
