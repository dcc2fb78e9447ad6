package supervisor

import (
	"context"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// sampleAfter is the wait for the next sample of a run of some age. As it grows
// with the age, an hour takes 250 samples, a year 620, and no run more than 850.
func sampleAfter(age time.Duration) time.Duration { return max(500*time.Millisecond, age/40) }

// sampleUsage records what the sandbox has consumed, from now until it ends. The
// result has the last figures.
func (s *supervisor) sampleUsage() {
	for began, running := time.Now(), true; running; running = s.sleep(sampleAfter(time.Since(began))) {
		if usage, err := s.usage(); err == nil {
			s.log.Add(record.Event{Type: record.TypeUsage, Source: record.Host, Usage: &usage})
		}
	}
}

// settleTraffic records the connections that are open at the end, before their
// gateway is killed. It holds that up for no longer than patience.
func (s *supervisor) settleTraffic(patience time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if n := s.ledger.Flush(ctx); n > 0 {
		s.log.Add(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeClose, Count: uint64(n), Reason: "the gateway did not report how its last connections ended"})
	}
}
