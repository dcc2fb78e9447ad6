package supervisor

import (
	"context"
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const maxRefusals = 8

// refusals reads the audit log, so that it knows of every kind and has nothing to keep.
func (s *supervisor) refusals(ctx context.Context, from control.LogPosition) (control.Refused, error) {
	var r control.Refused
	cursor := record.Cursor{Offset: from.Offset, Seq: from.Seq, Head: from.Head}
	err := cursor.Advance(record.Dir(s.RecordDir), func(e record.Event, _ []byte) error {
		if e.Verdict != record.Deny && e.Type != record.TypeLimit {
			return nil
		}
		switch line := fmt.Sprintf("%.600s", e.Summary()); {
		case slices.Contains(r.Lines, line):
		case len(r.Lines) < maxRefusals:
			r.Lines = append(r.Lines, line)
		default:
			r.More++
		}
		return ctx.Err()
	})
	r.Next = control.LogPosition{Offset: cursor.Offset, Seq: cursor.Seq, Head: cursor.Head}
	return r, err
}
