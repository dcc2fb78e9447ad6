package supervisor

import (
	"errors"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSavingMemoryWithAVolumeIsRefusedBeforeAnyWork(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		s := &snapshotter{lifecycle: f.lifecycle}
		s.config.Host.StateDir = t.TempDir()
		p := &s.config.Plan
		p.Isolation, p.Storage.Namespace = plan.QEMU, "default"
		f.must(checkSavable(*p, control.SnapshotRequest{}))

		p.Storage.NamedVolumes = []plan.NamedVolume{{Path: "/data"}}
		if _, err := s.save(t.Context(), control.SnapshotRequest{Name: "base"}); !errors.Is(err, wire.Invalid) {
			t.Errorf("saving gave %v", err)
		}
		f.wantCalls("")

		f.must(checkSavable(*p, control.SnapshotRequest{DiskOnly: true}))
		p.Isolation = plan.Namespace
		f.must(checkSavable(*p, control.SnapshotRequest{}))
	})
}
