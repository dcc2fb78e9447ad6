package gateway

import (
	"context"
	"sync"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxIdleStreams is how many streams are kept for later requests.
	maxIdleStreams = 64
	// idleStreamTime is the longest that one is kept, since it holds a goroutine of the supervisor's.
	idleStreamTime = time.Second
)

// requestStreams are those on which the supervisor is asked about requests. Opening and closing
// one costs both sides more than a decision does, so each is used again.
type requestStreams struct {
	supervisor *wire.Client

	mu     sync.Mutex
	idle   []*wire.Stream
	expiry *time.Timer // nil unless closeIdle is due
}

// ask puts a request to the supervisor. If ctx ends while the request waits, it is withdrawn.
func (s *requestStreams) ask(ctx context.Context, req proto.Request) (proto.RequestDecision, *grant, error) {
	// Until it is told to wait, the call keeps its slot in [gateway.requests] even if the workload hangs up.
	var decision proto.RequestDecision
	var err error
	stream := s.take()
	if stream == nil {
		decision, stream, err = proto.OpRequest.Open(context.WithoutCancel(ctx), s.supervisor, req)
	} else {
		err = roundTrip(stream, req, &decision)
	}
	if err != nil {
		return decision, nil, err
	}
	return (&grant{stream, s}).await(ctx, decision)
}

// roundTrip sends one message and receives another. It closes the stream if either fails.
func roundTrip(stream *wire.Stream, message, answer any) error {
	err := stream.Send(message)
	if err == nil {
		err = stream.Receive(answer)
	}
	if err != nil {
		_ = stream.Close()
	}
	return err
}

// take returns an idle stream, or nil.
func (s *requestStreams) take() *wire.Stream {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.idle) == 0 {
		return nil
	}
	stream := s.idle[len(s.idle)-1]
	s.idle = s.idle[:len(s.idle)-1]
	return stream
}

// keep reports whether it has room for a stream on which no request is in progress.
func (s *requestStreams) keep(stream *wire.Stream) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.idle) == maxIdleStreams {
		return false
	}
	s.idle = append(s.idle, stream)
	if s.expiry == nil {
		s.expiry = time.AfterFunc(idleStreamTime, s.closeIdle)
	}
	return true
}

func (s *requestStreams) closeIdle() {
	s.mu.Lock()
	idle := s.idle
	s.idle, s.expiry = nil, nil
	s.mu.Unlock()
	for _, stream := range idle {
		_ = stream.Close()
	}
}

// A grant is the supervisor's permission for one request, on which it awaits reports.
type grant struct {
	stream *wire.Stream // nil after the last report, since another request may have it then
	owner  *requestStreams
}

// await returns the first decision that is not pending, and g if that lets the request through.
func (g *grant) await(ctx context.Context, decision proto.RequestDecision) (_ proto.RequestDecision, _ *grant, err error) {
	stream := g.stream
	for decision.Pending && err == nil {
		decision = proto.RequestDecision{}
		stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
		err = stream.Receive(&decision)
		if !stop() {
			err = context.Cause(ctx)
		}
	}
	if err == nil {
		err = refusalIn(decision)
	}
	if err != nil {
		_ = stream.Close()
		return decision, nil, err
	}
	return decision, g, nil
}

// report returns once the supervisor has taken r. A report without More ends the grant.
func (g *grant) report(r proto.Report) {
	stream := g.stream
	if stream == nil {
		return
	}
	err := roundTrip(stream, r, new(wire.None))
	if r.More {
		return
	}
	g.stream = nil
	if err == nil && !g.owner.keep(stream) {
		_ = stream.Close()
	}
}
