package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// An agent that ends before it has stored a task's handle starts the task again, under a
// new ID. The command may be running by then, or done, and must not run twice. So the
// new attempt adopts the sandbox of the old one, through a link in this directory from
// the ID that it would have had.
const adoptedDir = "adopted"

func (n *node) adoptedPath(id string) string { return filepath.Join(n.host.StateDir, adoptedDir, id) }

// sandboxOf returns the ID of an attempt's sandbox, whether its own or adopted.
func (n *node) sandboxOf(taskID string) string {
	id := sandboxID(taskID)
	if adopted, err := os.Readlink(n.adoptedPath(id)); err == nil {
		return adopted
	}
	return id
}

// adopt returns the sandbox of an earlier attempt that Nomad never heard of, if its
// command has started. It destroys the task's other sandboxes, which Nomad has
// forgotten too, since it runs one attempt at a time.
func (n *node) adopt(ctx context.Context, task *pb.TaskConfig, logs *logs) (*sandbox.Sandbox, error) {
	for _, box := range n.sandboxesWhere(func(labels map[string]string) bool {
		return labels[labelAlloc] == task.GetAllocId() && labels[labelTask] == task.GetName()
	}) {
		if err := logs.open(ctx); err != nil { // or they would end with this sandbox
			return nil, err
		}
		// A set-up's sandbox is not detached.
		if box.State().Detach && !box.Acknowledged() && box.Started(ctx) == nil {
			link := n.adoptedPath(sandboxID(task.GetId()))
			err := errors.Join(os.MkdirAll(filepath.Dir(link), 0o700), os.Symlink(box.ID(), link))
			if err != nil {
				return nil, fmt.Errorf("take over the task's earlier sandbox, whose command has started: %w", err)
			}
			return box, nil
		}
		if err := box.Destroy(ctx); err != nil {
			return nil, fmt.Errorf("remove the task's earlier sandbox: %w", err)
		}
	}
	return nil, nil
}

// sweepAdoptions removes the links to sandboxes whose records are gone.
func (n *node) sweepAdoptions() error {
	links, err := os.ReadDir(n.adoptedPath(""))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, link := range links {
		id, _ := os.Readlink(n.adoptedPath(link.Name()))
		if _, kept := n.records.Find(id); !kept {
			err = errors.Join(err, os.RemoveAll(n.adoptedPath(link.Name())))
		}
	}
	return err
}

// starts has the starts of one task take turns. A plugin that outlives its agent may
// still be at the last agent's when the next one asks.
type starts struct{ byTask sync.Map }

func (s *starts) await(task *pb.TaskConfig) (done func()) {
	key, ours := [2]string{task.GetAllocId(), task.GetName()}, make(chan struct{})
	for {
		theirs, busy := s.byTask.LoadOrStore(key, ours)
		if !busy {
			return func() {
				s.byTask.Delete(key)
				close(ours)
			}
		}
		<-theirs.(chan struct{})
	}
}
