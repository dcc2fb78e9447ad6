package build

import (
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// namePrefix starts the names of the build's sandboxes. Builds of one subject and owner have the same.
func (b *Builder) namePrefix() string {
	return fmt.Sprintf("build-%.6x-", sha256.Sum256(fmt.Appendf(nil, "%q", append([]string{b.options.Owner}, b.options.Subject...))))
}

// join moves a build whose first sandbox Nomad has just placed to the node where its subject was
// first built, so that the lock and the cache there make one build of all. If that node does not
// start the spec, the next is tried, up to the build's own.
//
// Each build looks only after its own sandbox is placed, so those that begin at once see the same
// first one. Anybody in the namespace can forge a name, so nothing but a node is taken from it.
func (b *Builder) join(ctx context.Context, spec client.Spec) {
	baseIsOnNode := spec.Spec.Snapshot != "" || plan.IsBuilt(spec.Spec.Image)
	if len(b.options.Subject) == 0 || baseIsOnNode {
		return
	}
	firsts, err := b.client.FirstOnEachNode(ctx, b.box.Namespace, b.namePrefix())
	if err != nil {
		b.say("not looking for the same build on other nodes: %v", err)
	}
	for _, first := range firsts {
		if first.Node == b.box.Node {
			b.box.keep = first.ID == b.box.ID // for the others to find, even between steps
			return
		}
		spec.Name, spec.Node = b.namePrefix()+client.NewName(), first.Node
		box, err := b.client.Start(ctx, spec)
		if err == nil {
			b.say("joining the same build on node %.8s", box.Node)
			b.Close()
			b.hold(ctx, box)
			return
		}
		b.say("not joining the same build on node %.8s: %v", first.Node, err)
	}
}
