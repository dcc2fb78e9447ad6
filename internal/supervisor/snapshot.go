package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/overlay"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// snapshot saves the sandbox in its node's store.
func (s *supervisor) snapshot(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
	draft, err := s.Host.Snapshots().Begin(ctx, s.SnapshotRef(req.Name), s.SnapshotSource())
	if err != nil {
		return control.SnapshotResponse{}, err
	}
	defer draft.Close()

	memory := s.isVM() && !req.DiskOnly
	err = s.still(ctx, func(ctx context.Context, conn *wire.Client) error {
		// A cache entry is only ever used as it was meant to be.
		if !memory || draft.Kind() == snapshot.Named {
			if err := s.saveFiles(ctx, conn, draft); err != nil {
				return fromGuest(err)
			}
		}
		if !memory {
			return nil
		}
		draft.Shape = s.machine.Description
		return s.saveMemory(ctx, draft.MachineDir())
	})
	if err == nil {
		err = draft.Commit(ctx)
	}
	if err != nil {
		return control.SnapshotResponse{}, err
	}
	s.recordState(fmt.Sprintf("saved snapshot %s (%s)", draft.Name, draft.Digest))
	return control.SnapshotResponse{Name: draft.Name, Digest: draft.Digest, HasMemory: memory}, nil
}

// saveFiles has the agent send what the frozen workload has written. Nothing here mounts
// the sandbox's disk.
func (s *supervisor) saveFiles(ctx context.Context, conn *wire.Client, draft *snapshot.Draft) (err error) {
	var replaced []string
	if !s.isVM() {
		if replaced, err = overlay.Replaced(ctx, fmt.Sprintf("/proc/%d/root%s", s.machine.PID(), agent.UpperDir)); err != nil {
			return err
		}
	}
	var req agent.LayerRequest
	if draft.Kind() == snapshot.Named { // a fork or a set-up is the same task, and keeps these
		for _, c := range s.Copies {
			if c.To != "/" {
				req.Omit = append(req.Omit, c.To)
			}
		}
		for _, v := range s.Plan.Volumes {
			req.Omit = append(req.Omit, v.Destination)
		}
	}
	_, stream, err := agent.Layer.Open(ctx, conn, req)
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()

	list := stream.Writer(wire.Stdin)
	_, err = io.WriteString(list, strings.Join(replaced, "\x00"))
	if err := errors.Join(err, list.Close()); err != nil {
		return err
	}
	return draft.AddDisk(ctx, stream.Reader(wire.Stdout))
}
