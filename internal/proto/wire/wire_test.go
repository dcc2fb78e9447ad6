package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/hashicorp/yamux"
)

const (
	shout Op[string, string] = "shout"
	count Op[None, None]     = "count"
	stall Op[None, None]     = "stall"
)

func connect(t *testing.T) *Client {
	mux := Mux{}
	shout.Handle(mux, func(_ context.Context, s string) (string, error) {
		if s == "" {
			return "", errors.New("nothing to shout")
		}
		return strings.ToUpper(s), nil
	})
	count.HandleStream(mux, func(_ context.Context, _ None, s *Stream) error {
		if err := s.Send(None{}); err != nil {
			return err
		}
		n, err := io.Copy(io.Discard, s.Reader(Stdin))
		return errors.Join(err, s.Send(n))
	})
	stall.Handle(mux, func(ctx context.Context, _ None) (None, error) {
		<-ctx.Done()
		return None{}, nil
	})
	near, far := net.Pipe()
	go mux.Serve(t.Context(), far)
	client := NewClient(near)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestCall(t *testing.T) {
	client := connect(t)
	if got, err := shout.Call(t.Context(), client, "hi"); got != "HI" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := shout.Call(t.Context(), client, ""); !errors.Is(err, RemoteError{Message: "nothing to shout"}) {
		t.Errorf("a handler's error arrived as %v", err)
	}
	if _, err := Op[None, None]("later").Call(t.Context(), client, None{}); !errors.Is(err, RemoteError{Unsupported, "unknown operation later"}) {
		t.Errorf("an unknown operation gave %v", err)
	}
	if _, err := shout.Call(t.Context(), client, strings.Repeat("a", MaxFrame)); err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Errorf("an oversized request gave %v", err)
	}
}

func TestStreamCarriesMoreThanAFrame(t *testing.T) {
	_, stream, err := count.Open(t.Context(), connect(t), None{})
	if err != nil {
		t.Fatal(err)
	}
	defer stream.Close()
	const size = 2*MaxFrame + 1
	w := stream.Writer(Stdin)
	_, err = w.Write(make([]byte, size))
	var got int
	if err := errors.Join(err, w.Close(), stream.Receive(&got)); err != nil || got != size {
		t.Errorf("%d of %d bytes arrived: %v", got, size, err)
	}
}

func TestCallHonoursItsContext(t *testing.T) {
	deaf, far := net.Pipe()
	defer far.Close()
	for name, client := range map[string]*Client{"slow handler": connect(t), "peer that reads nothing": NewClient(deaf)} {
		ctx, cancel := context.WithCancel(t.Context())
		go cancel()
		if _, err := stall.Call(ctx, client, None{}); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestClientHangsUpOnAServerThatOpensStreams(t *testing.T) {
	near, far := net.Pipe()
	client := NewClient(near)
	server, err := yamux.Server(far, sessionConfig())
	if err != nil {
		t.Fatal(err)
	}
	_, _ = server.Open()
	<-client.Done()
	if _, err := shout.Call(t.Context(), client, "hi"); err == nil {
		t.Error("the client is still usable")
	}
}

type replay struct {
	net.Conn
	io.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.Reader.Read(p) }

func FuzzReadFrame(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00\x02{}"))
	f.Add([]byte("\x04\xff\xff\xff\xff"))
	f.Add([]byte("\x02\x00\x00\x00\x09cut"))
	f.Fuzz(func(t *testing.T, input []byte) {
		s := &Stream{conn: replay{Reader: bytes.NewReader(input)}}
		for read := 0; ; {
			_, payload, err := s.ReadFrame()
			if cap(s.buf) > MaxFrame {
				t.Fatalf("allocated %d bytes", cap(s.buf))
			}
			if errors.Is(err, io.EOF) && read != len(input) {
				t.Fatalf("a clean end after %d of %d bytes", read, len(input))
			}
			if err != nil {
				return
			}
			read += headerSize + len(payload)
		}
	})
}
