package driver

import (
	"context"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
)

const (
	// progressInterval spaces out progress events, since Nomad keeps only a task's last ten.
	progressInterval = 30 * time.Second
	collectInterval  = 10 * time.Minute
)

// prepare gets the task's image, snapshot and set-up ready, until release is called.
// It has no deadline: a slow registry is no fault, and the store gives up on a silent one.
func (d *driver) prepare(ctx context.Context, n *nodeSettings, task *pb.TaskConfig, config *sandbox.Config, log *os.File) (release func(), err error) {
	var (
		last    image.Progress
		setupID string
	)
	release, err = node.Prepare(ctx, n.host, config, node.Options{
		Progress: func(p image.Progress) {
			if p.Stage != last.Stage || p.Elapsed-last.Elapsed >= progressInterval {
				last = p
				d.announce(task, p.String())
			}
		},
		Say:         func(line string) { d.announce(task, line) },
		SetupOutput: log,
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
	if image.Unavailable(err) {
		err = recoverable{err}
	}
	return release, err
}

// collect keeps the node's caches within their limits until ctx ends.
func (d *driver) collect(ctx context.Context, n *nodeSettings) {
	every(ctx, collectInterval, func() {
		if _, err := n.host.Collect(ctx); err != nil && ctx.Err() == nil {
			d.log.Warn("could not trim the caches", "error", err)
		}
	})
}
