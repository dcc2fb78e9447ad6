package local

import (
	"cmp"
	"context"
	"os"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

var _ client.Orderer = backend{}

func (b backend) DialForOrders(ctx context.Context, box client.Info) (*wire.Client, error) {
	return b.Dial(ctx, box)
}

// Deliver needs no key, since only root can reach a supervisor.
func (b backend) Deliver(ctx context.Context, conn *wire.Client, order control.Order, _ ssh.Signer) (control.SignedOrder, error) {
	order.Challenge = "" // so that callers at the same moment do not conflict
	checked := control.CheckedOrder{Order: order, By: cmp.Or(os.Getenv("SUDO_USER"), "root") + " on the node"}
	return control.SignedOrder{}, b.host.Obey(ctx, conn, checked)
}

func (backend) Spread(context.Context, []control.SignedOrder) error { return nil }

func (b backend) Holds(_ context.Context, namespace string) ([]control.Hold, error) {
	return b.host.Holds().List(namespace)
}
