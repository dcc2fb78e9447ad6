package supervisor

import (
	"context"
	"errors"

	"github.com/paddock-sandbox/paddock/internal/control"
)

func (s *supervisor) snapshot(context.Context, control.SnapshotRequest) (control.SnapshotResponse, error) {
	return control.SnapshotResponse{}, errors.New("this build cannot make snapshots")
}
