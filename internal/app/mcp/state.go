package mcp

import (
	"context"
	"errors"
	"fmt"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxSnapshots keeps a loop from filling the node's store.
const maxSnapshots = 8

// snapshot chooses the name itself, or a model could replace a snapshot that others start from.
func (c call) snapshot(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.snapshots) == maxSnapshots {
		return nil, fmt.Errorf("this session has made its %d snapshots", maxSnapshots)
	}
	name := fmt.Sprintf("%s-%d", c.box.Name, len(c.snapshots)+1)
	made, err := c.box.Snapshot(ctx, control.SnapshotRequest{Name: name})
	if err != nil {
		return nil, err
	}
	c.snapshots = append(c.snapshots, name)
	what := "files"
	if made.HasMemory {
		what = "files and processes"
	}
	return success(fmt.Sprintf("Saved the sandbox's %s as snapshot %s", what, name)), nil
}

func (c call) reset(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	if err := c.box.Reset(ctx); err != nil {
		return nil, err
	}
	return success("The sandbox is as it was at its start."), nil
}

func (c call) diff(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	var patch clipBuffer
	changes, err := c.box.Diff(ctx, &patch)
	if err != nil {
		return nil, err
	}
	if changes.Error != "" {
		return nil, errors.New(changes.Error)
	}
	return success(annotate(patch.take(), "files changed in %s: %d", changes.Dir, changes.Changed)), nil
}
