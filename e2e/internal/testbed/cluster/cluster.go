// Package cluster runs a real Nomad and a real Vault, from PATH, inside a testbed.
package cluster

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// dataDirLength is the length of the path of Nomad's data directory. It leaves no
// room for a socket's name, so that nothing can come to depend on a short one.
const dataDirLength = 100

// A Cluster is a Nomad and a Vault with a directory of their own. A testbed has
// room for one at a time.
type Cluster struct {
	Nomad *Nomad
	Vault *Vault
	// Nodes are the clients, if Options.Nodes asks for any. Nomad is then only a server.
	Nodes []*Node

	dir     string
	watch   *testbed.Watch
	unmount func() error // the state directory, if it has a filesystem
}

// Options are what few tests need of a cluster.
type Options struct {
	// ACLs turns Nomad's on. The cluster's own client then has a management token.
	ACLs bool
	// TLS has the agents serve only TLS, to callers with a certificate.
	TLS bool
	// PluginConfig is added to the plugin's config block.
	PluginConfig string
	// SetUp takes the place of the usual plugin_dir and plugin block. It is called before
	// the client first starts, to write its own into [Paths.ConfigDir]. It does not go with Nodes.
	SetUp func(Paths) error
	// ClientConfig is added to the client block.
	ClientConfig string
	// RawExec turns on the raw_exec driver too, for comparisons.
	RawExec bool
	// Nodes is how many clients to run, each in a network of its own, in place of the
	// usual one. They reach the server and Vault, but cannot resolve names.
	Nodes int
	// NoClient leaves the server alone, for nodes that a test simulates.
	NoClient bool
	// MemoryMiB is what each client has to offer, if not plenty.
	MemoryMiB int
	// StateMiB gives the state directory a filesystem of its own, of that size.
	StateMiB int
}

// listen returns the address at which the server and Vault take connections.
func (o Options) listen() string {
	if o.Nodes > 0 {
		return "0.0.0.0" // of the testbed, whose veth pairs lead only to its machines
	}
	return "127.0.0.1"
}

// Start returns once the cluster can run Paddock tasks, under a policy made of
// the given files.
func Start(ctx context.Context, policyFiles map[string]string) (*Cluster, error) {
	return Options{}.Start(ctx, policyFiles)
}

// Start is like the function, with options.
func (o Options) Start(ctx context.Context, policyFiles map[string]string) (_ *Cluster, err error) {
	// Unlike /tmp, this is seldom a tmpfs, whose pages would count as a task's memory.
	dir, err := os.MkdirTemp("/var/tmp", "paddock-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: dir}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	paths := Paths{
		Dir:      dir,
		DataDir:  filepath.Join(dir, "nomad"+strings.Repeat("_", dataDirLength-len(dir+"/nomad"))),
		StateDir: filepath.Join(dir, "state"),
		Policy:   filepath.Join(dir, "policy.d"),
	}
	if err := os.Mkdir(paths.Policy, 0o755); err != nil {
		return nil, err
	}
	for name, content := range policyFiles {
		if err := os.WriteFile(filepath.Join(paths.Policy, name), []byte(content), 0o644); err != nil {
			return nil, err
		}
	}
	if o.StateMiB > 0 {
		c.unmount, err = testbed.MountDisk(paths.StateDir, o.StateMiB)
		if err != nil {
			return nil, err
		}
	}
	c.watch, err = testbed.NewWatch(paths.StateDir)
	if err != nil {
		return nil, err
	}
	c.Vault, err = StartVault(ctx, dir, o.listen())
	if err != nil {
		return nil, err
	}
	c.Nomad, err = startNomad(ctx, paths, o)
	if err != nil {
		return nil, err
	}
	return c, c.startNodes(ctx, o)
}

// Close ends the tasks, Nomad and Vault, and removes their files. It is an error
// for anything of a sandbox to remain.
func (c *Cluster) Close() error {
	var errs []error
	for _, node := range c.Nodes {
		errs = append(errs, node.shutDown())
	}
	if c.Nomad != nil {
		errs = append(errs, c.Nomad.close())
	}
	if c.Vault != nil {
		c.Vault.close()
	}
	if c.watch != nil {
		errs = append(errs, c.watch.Check(context.Background()), c.watch.Close())
	}
	if c.unmount != nil {
		errs = append(errs, c.unmount())
	}
	return errors.Join(append(errs, os.RemoveAll(c.dir))...)
}
