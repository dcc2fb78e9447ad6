package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
)

const (
	// progressInterval spaces out progress events, since Nomad keeps only a task's last ten.
	progressInterval = 30 * time.Second
	collectInterval  = 10 * time.Minute
)

// launch starts the task's sandbox.
// It has no deadline: a slow registry is no fault, and the store gives up on a silent one.
func (d *driver) launch(ctx context.Context, n *nodeSettings, task *pb.TaskConfig, config sandbox.Config, logs *logs) (*sandbox.Sandbox, error) {
	var (
		last    image.Progress
		setupID string
	)
	box, err := n.Start(ctx, config, node.Options{
		Progress: func(p image.Progress) {
			if p.Stage != last.Stage || p.Elapsed-last.Elapsed >= progressInterval {
				last = p
				d.announce(task, p.String())
			}
		},
		Say:         func(line string) { d.announce(task, line) },
		SetupOutput: logs.Stderr,
		BeforeSpawn: func(config *sandbox.Config) (stdio sandbox.Stdio, err error) {
			config.RecordDir, err = n.reserveRecord(task)
			if err != nil {
				return stdio, err
			}
			if err := logs.open(ctx); err != nil {
				return stdio, recoverable{err}
			}
			d.announce(task, fmt.Sprintf("Starting a %s sandbox; its record is %s", config.Plan.Isolation, config.RecordDir))
			return logs.Stdio, nil
		},
		SetupRecord: func(id string) (string, error) {
			setupID = id
			return n.records.Reserve(retention.Entry{
				ID: id, Namespace: task.GetNamespace(), Job: task.GetJobId(),
				Alloc: task.GetAllocId(), AllocDir: task.GetAllocDir(), Task: task.GetName(),
			})
		},
	})
	if setupID != "" {
		n.records.Publish(ctx, setupID)
	}
	if errors.Is(err, wire.NoRoom) || image.Unavailable(err) {
		err = recoverable{err}
	}
	return box, err
}

// collect keeps the node's caches within their limits until ctx ends.
func (d *driver) collect(ctx context.Context, n *nodeSettings) {
	every(ctx, collectInterval, func() {
		if _, err := node.Collect(ctx, n.Host); err != nil && ctx.Err() == nil {
			d.log.Warn("could not trim the caches", "error", err)
		}
	})
}
