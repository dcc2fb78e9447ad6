package driver

import (
	"context"
	"fmt"
	"sync"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
)

// destroyEarlierAttempts destroys the sandboxes of a task's earlier attempts. Nomad runs one at a
// time, so it has forgotten them: an agent that ends before it has stored a handle starts
// the task again under a new ID. It never waited for them, so their commands never ran.
func (n *nodeSettings) destroyEarlierAttempts(ctx context.Context, task *pb.TaskConfig, logs *logs) error {
	for _, box := range n.SandboxesOf(task.GetAllocId(), task.GetName()) {
		if err := logs.open(ctx); err != nil { // or they would end with this sandbox
			return err
		}
		if err := box.Destroy(ctx); err != nil {
			return fmt.Errorf("remove the task's earlier sandbox: %w", err)
		}
	}
	return nil
}

// startLocks serialises the starts of each task. A plugin that outlives its agent may
// still be at the last agent's when the next one asks.
type startLocks struct{ byTask sync.Map }

// lock calls beforeWaiting if another start holds the task's lock.
func (s *startLocks) lock(task *pb.TaskConfig, beforeWaiting func()) (unlock func()) {
	key, ours := [2]string{task.GetAllocId(), task.GetName()}, make(chan struct{})
	for {
		theirs, busy := s.byTask.LoadOrStore(key, ours)
		if !busy {
			return func() {
				s.byTask.Delete(key)
				close(ours)
			}
		}
		beforeWaiting()
		<-theirs.(chan struct{})
	}
}
