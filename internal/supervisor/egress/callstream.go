package egress

import (
	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A callStream carries one call after another. Most are decided at once, and take no goroutine
// but the stream's own. Only one that waits needs another, to see the gateway withdraw it.
type callStream struct {
	*wire.Stream
	withdraw func()
	// watched is not nil while that goroutine reads. It gets the next report, or is closed if there is none.
	watched chan gateway.Report
}

// sendPending tells the gateway that its request waits, and so may be withdrawn.
func (s *callStream) sendPending() {
	s.watch()
	_ = s.Send(gateway.RequestDecision{Pending: true}) // if the gateway has gone, the call is withdrawn
}

// watch has the call withdrawn if the gateway ends the stream before its next report.
func (s *callStream) watch() {
	if s.watched != nil {
		return
	}
	watched := make(chan gateway.Report, 1)
	s.watched = watched
	go func() {
		defer close(watched)
		var report gateway.Report
		if s.Receive(&report) != nil {
			s.withdraw()
			return
		}
		watched <- report
	}()
}

// nextReport returns false if the gateway has ended the stream.
func (s *callStream) nextReport() (report gateway.Report, ok bool) {
	if s.watched == nil {
		err := s.Receive(&report)
		return report, err == nil
	}
	report, ok = <-s.watched
	if ok {
		s.watched = nil
	}
	return report, ok
}

// nextRequest returns false if the stream has ended, or its last call has waited and was never reported.
func (s *callStream) nextRequest() (req gateway.Request, ok bool) {
	if s.watched != nil {
		return req, false
	}
	err := s.Receive(&req)
	return req, err == nil
}
