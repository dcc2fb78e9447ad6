package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// A Node is a Nomad client on a machine of its own. It shares the cluster's policy
// and nothing else. Its API calls go to the server.
type Node struct {
	*Nomad
	*testbed.Machine

	watch *testbed.Watch
}

// startNodes gives a Nomad that has only a server its clients.
func (c *Cluster) startNodes(ctx context.Context, o Options) error {
	for i := range o.Nodes {
		name := fmt.Sprint("node", i+1)
		dir := filepath.Join(c.dir, name)
		machine, err := testbed.NewMachine()
		if err != nil {
			return err
		}
		node := &Node{Machine: machine, Nomad: &Nomad{
			Client: c.Nomad.Client, options: o, certDir: c.Nomad.certDir, name: name, machine: machine,
			Paths: Paths{Dir: dir, DataDir: filepath.Join(dir, "nomad"), StateDir: filepath.Join(dir, "state"), Policy: c.Nomad.Policy},
		}}
		c.Nodes = append(c.Nodes, node)
		if err := errors.Join(os.Mkdir(dir, 0o755), node.installPlugin(), node.installNoNetwork()); err != nil {
			return err
		}
		node.watch, err = testbed.NewWatch(node.StateDir)
		if err != nil {
			return err
		}
	}
	var starts errgroup.Group
	for _, node := range c.Nodes {
		starts.Go(func() error { return node.StartClient(ctx) })
	}
	return starts.Wait()
}

// Name returns the node's name in Nomad.
func (n *Node) Name() string { return n.name }

// Crash kills the client, its plugin and its sandboxes. StartClient brings it back.
func (n *Node) Crash() error {
	err := n.Kill()
	n.StopClient(syscall.SIGKILL)
	return err
}

// CheckLeaks returns an error if anything is left of the node's sandboxes.
func (n *Node) CheckLeaks(ctx context.Context) error { return n.watch.Check(ctx) }

func (n *Node) shutDown() error {
	err := errors.Join(n.close(), n.Close())
	if n.watch != nil {
		err = errors.Join(err, n.watch.Check(context.Background()), n.watch.Close())
	}
	return err
}
