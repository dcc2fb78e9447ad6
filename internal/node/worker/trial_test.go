package worker

import (
	"context"
	"maps"
	"net"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestTrialsDoNotPileUpAtAWorker(t *testing.T) {
	w, mux := &Worker{}, wire.Mux{}
	w.callers.Store(2) // one runs, and one waits
	trial.Run.HandleStream(mux, func(ctx context.Context, t trial.Trial, s *wire.Stream) error { return w.serveTrial(ctx, t, nil, s) })
	ours, theirs := net.Pipe()
	go mux.Serve(t.Context(), theirs)
	client := wire.NewClient(ours)
	defer client.Close()
	reply, err := trial.Run.Call(t.Context(), client, trial.Trial{})
	if err != nil || reply.Error == nil || reply.Error.Cause != trial.Busy {
		t.Errorf("a third trial got %+v, %v", reply, err)
	}
}

func TestASetupGetsTheBatchsValuesEvenIfEmpty(t *testing.T) {
	batch := map[string]string{"EMPTY": "", "FULL": "batch"}
	task := map[string]string{"EMPTY": "task", "FULL": "task", "OWN": "task"}
	shared, own := splitEnv(trial.Trial{Env: batch, Task: trial.Task{Env: task}}, task)
	if !maps.Equal(shared, batch) || own["EMPTY"] != "task" {
		t.Errorf("the set-up gets %v, and the command %v", shared, own)
	}
}

func TestTrialWaitsWhileItsNamespaceIsFull(t *testing.T) {
	svc, err := service.New(service.Config{StateDir: t.TempDir()}, hclog.NewNullLogger())
	if err != nil {
		t.Fatal(err)
	}
	w := &Worker{
		service: func() *service.Service { return svc },
		configure: func(context.Context, policy.Request) (sandbox.Config, error) {
			return sandbox.Config{}, wire.Limit.Errorf("no room for another record")
		},
	}
	if _, refusal := w.decide(t.Context(), trial.Trial{Task: trial.Task{ID: "a", Command: []string{"true"}}}); refusal == nil || refusal.Cause != trial.Busy {
		t.Errorf("got %+v", refusal)
	}
}

func TestATrialOfAQuarantinedJobIsHeld(t *testing.T) {
	n := node.Local(sandbox.Host{StateDir: t.TempDir()}, "")
	config := sandbox.Config{
		ID: "later", Labels: map[string]string{service.LabelJob: "batch"},
		Plan: plan.Plan{Storage: plan.Storage{Namespace: "agents", Snapshot: "absent"}},
	}
	if got := RunTrial(t.Context(), n, trial.Trial{}, config, t.TempDir()); got == nil || got.Cause != trial.Refused {
		t.Errorf("with no hold, got %+v", got)
	}
	order := control.Order{Kind: control.OrderQuarantine, Hold: control.NewHoldID(), Subject: control.Subject{Sandbox: "earlier", Namespace: "agents", Job: "batch"}}
	if err := n.Host.Holds().Add(control.Hold{CheckedOrder: control.CheckedOrder{Order: order}}); err != nil {
		t.Fatal(err)
	}
	if got := RunTrial(t.Context(), n, trial.Trial{}, config, t.TempDir()); got == nil || got.Cause != trial.Held {
		t.Errorf("with a hold, got %+v", got)
	}
}
