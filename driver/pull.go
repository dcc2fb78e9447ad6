package driver

import (
	"context"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/image"
	"github.com/paddock-sandbox/paddock/policy"
)

// progressInterval spaces out progress events, since Nomad keeps only a task's last ten.
const progressInterval = 30 * time.Second

// pull has no deadline: a slow registry is no fault, and the store gives up on a silent one.
func (d *driver) pull(ctx context.Context, node *node, task *pb.TaskConfig, plan policy.Plan) (image.Image, error) {
	store, err := node.host.Images()
	if err != nil {
		return image.Image{}, err
	}
	store.Anonymous = plan.AnonymousPull
	var last image.Progress
	img, err := store.Pull(ctx, plan.Image, func(p image.Progress) {
		if p.Stage != last.Stage || p.Elapsed-last.Elapsed >= progressInterval {
			last = p
			d.announce(task, p.String())
		}
	})
	if image.Unavailable(err) {
		err = recoverable{err}
	}
	return img, err
}
