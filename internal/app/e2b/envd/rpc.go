package envd

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

const (
	// maxMessage bounds a request, most of which may be input in base64.
	maxMessage = 16 << 20
	// defaultKeepalive is for a caller that names no interval.
	defaultKeepalive = 50 * time.Second
)

var options = connect.WithHandlerOptions(
	connect.WithCodec(strictJSON("json")),
	connect.WithCodec(strictJSON("json; charset=utf-8")),
	connect.WithReadMaxBytes(maxMessage),
	connect.WithCompressMinBytes(maxMessage), // so never: it is not worth the CPU
)

// strictJSON refuses the fields that it does not know, where Connect's own codec would
// let a newer SDK believe that they had been obeyed.
type strictJSON string

func (name strictJSON) Name() string { return string(name) }

func (strictJSON) Marshal(message any) ([]byte, error) {
	return protojson.Marshal(message.(proto.Message))
}

func (strictJSON) Unmarshal(data []byte, message any) error {
	if err := protojson.Unmarshal(data, message.(proto.Message)); err != nil {
		return fmt.Errorf("the request is malformed, or has a field that Paddock does not support: %w", err)
	}
	return nil
}

func unary[Request, Response any](handle func(call, context.Context, *Request) (*Response, error)) func(call, string) http.Handler {
	return func(c call, procedure string) http.Handler {
		return connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, req *Request) (*Response, error) {
			resp, err := handle(c, ctx, req)
			return resp, rpcError(err)
		}, options)
	}
}

func streaming[Request, Response any](handle func(call, context.Context, *Request, *sender[Response]) error) func(call, string) http.Handler {
	return func(c call, procedure string) http.Handler {
		return connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, req *Request, s *connect.ServerStream[Response]) error {
			return rpcError(handle(c, ctx, req, &sender[Response]{stream: s}))
		}, options)
	}
}

func receiving[Request, Response any](handle func(call, context.Context, *connect.ClientStream[Request]) (*Response, error)) func(call, string) http.Handler {
	return func(c call, procedure string) http.Handler {
		return connect.NewClientStreamHandlerSimple(procedure, func(ctx context.Context, s *connect.ClientStream[Request]) (*Response, error) {
			resp, err := handle(c, ctx, s)
			return resp, rpcError(err)
		}, options)
	}
}

// A sender is a stream of responses that is safe for concurrent use.
type sender[Response any] struct {
	mu     sync.Mutex
	stream *connect.ServerStream[Response]
}

func (s *sender[Response]) send(resp *Response) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stream.Send(resp)
}

// keepAlive sends ping as often as the request asks, so that no proxy takes a quiet
// stream for a dead one. It sends nothing after stop has returned.
func (s *sender[Response]) keepAlive(request http.Header, ping *Response) (stop func()) {
	interval := defaultKeepalive
	if seconds, err := strconv.ParseUint(request.Get("Keepalive-Ping-Interval"), 10, 16); err == nil && seconds > 0 {
		interval = time.Duration(seconds) * time.Second
	}
	stopped := make(chan struct{})
	var pinger sync.WaitGroup
	pinger.Go(func() {
		tick := time.Tick(interval)
		for {
			select {
			case <-tick:
				_ = s.send(ping) // the request's context ends too
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		pinger.Wait()
	}
}
