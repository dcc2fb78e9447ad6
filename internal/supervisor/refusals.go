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
func (s *supervisor) refusals(ctx context.Context, from record.Cursor) (control.Refused, error) {
	r := control.Refused{Next: from}
	err := r.Next.Advance(record.Dir(s.RecordDir), func(e record.Event, _ []byte) error {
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
	return r, err
}
