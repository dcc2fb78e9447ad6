package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

var _ Orderer = (*cluster)(nil)

var errNoOperatorsServer = errors.New("no record server of an operators' namespace can be reached on its node")

// DialForOrders prefers the operators' way, which needs no access to the task's namespace, and which no profile closes.
func (c *cluster) DialForOrders(ctx context.Context, box Info) (*wire.Client, error) {
	conn, err := c.reach(ctx, box)
	if errors.Is(err, errNoOperatorsServer) {
		return dialAllocation(ctx, c.api, box)
	}
	return conn, err
}

// reach connects to a sandbox through its node's record server in an operators' namespace.
func (c *cluster) reach(ctx context.Context, box Info) (*wire.Client, error) {
	server, err := c.dialOperatorsServer(ctx, box.Node)
	if err != nil {
		return nil, err
	}
	_, stream, err := records.Reach.Open(ctx, server, records.TaskRef{Alloc: box.ID, Task: box.Task, Evidence: box.evidence})
	if err != nil {
		_ = server.Close()
		return nil, err
	}
	return wire.NewClient(struct {
		io.Reader
		io.Writer
		io.Closer
	}{stream.Reader(wire.Stdout), stream.Writer(wire.Stdin), server}), nil
}

func (c *cluster) dialOperatorsServer(ctx context.Context, node string) (*wire.Client, error) {
	byNode, _ := c.recordServers(ctx, node) // the caller has another way, with errors of its own
	for _, server := range byNode[node] {
		conn, err := server.Dial(ctx)
		if err != nil {
			continue
		}
		if described, err := records.Describe.Call(ctx, conn, wire.None{}); err == nil && described.AllNamespaces {
			return conn, nil
		}
		_ = conn.Close()
	}
	return nil, errNoOperatorsServer
}

func (*cluster) Deliver(ctx context.Context, conn *wire.Client, order control.Order, key ssh.Signer) (control.SignedOrder, error) {
	if key == nil {
		return control.SignedOrder{}, ErrNoKey
	}
	signed, err := order.Sign(key)
	if err == nil && conn != nil {
		_, err = control.Give.Call(ctx, conn, signed)
	}
	if err != nil {
		return control.SignedOrder{}, err
	}
	return signed, nil
}

func (c *cluster) Spread(ctx context.Context, orders []control.SignedOrder) error {
	survey, err := c.askRecordServers(ctx, "", func(_ RecordServer, conn *wire.Client) error {
		for _, order := range orders {
			// A server of some other namespace has no such sandbox.
			if _, err := records.Spread.Call(ctx, conn, order); err != nil && !errors.Is(err, wire.NotFound) {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, ErrNoRecordServer) && orders[0].Order.Kind == control.OrderRelease {
		return nil // no other node can have been told of the hold
	}
	if err := errors.Join(err, survey.Unanswered); err != nil {
		return fmt.Errorf("not every node has been told: %w", err)
	}
	return nil
}

func (c *cluster) Holds(ctx context.Context, namespace string) (holds []control.Hold, err error) {
	var mu sync.Mutex
	survey, err := c.askRecordServers(ctx, "", func(_ RecordServer, conn *wire.Client) error {
		var found []control.Hold
		_, err := records.ListHolds.Call(ctx, conn, namespace, func(r io.Reader) error { return json.NewDecoder(r).Decode(&found) })
		mu.Lock()
		defer mu.Unlock()
		holds = append(holds, found...)
		return err
	})
	return holds, errors.Join(err, survey.Unanswered)
}
