package node

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSimultaneousStartsCannotExceedTheQuota(t *testing.T) {
	var (
		n        = Node{Host: sandbox.Host{StateDir: t.TempDir()}, Quota: new(Quota)}
		wg       sync.WaitGroup
		admitted atomic.Int64
		cancels  = make(chan func(), 50)
	)
	reserve := func(id, profile string) (func(), error) {
		return n.Reserve(sandbox.Config{ID: id, Plan: plan.Plan{Profile: profile, MaxSandboxes: 3}})
	}
	for i := range cap(cancels) {
		wg.Go(func() {
			cancel, err := reserve(fmt.Sprint(i), "p")
			if err == nil {
				admitted.Add(1)
				cancels <- cancel
			} else if !errors.Is(err, wire.NoRoom) {
				t.Errorf("a full node gives %v", err)
			}
		})
	}
	wg.Wait()
	if admitted.Load() != 3 {
		t.Fatalf("%d starts were admitted", admitted.Load())
	}
	if _, err := reserve("other", "another profile"); err != nil {
		t.Errorf("another profile gets %v", err)
	}
	(<-cancels)()
	for range 2 { // as by a worker, and then by Start
		if _, err := reserve("next", "p"); err != nil {
			t.Errorf("the place that was freed gives %v", err)
		}
	}
}
