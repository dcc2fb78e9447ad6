package interact

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestIdleIsThePolicys(t *testing.T) {
	if Idle != plan.IdleCommand {
		t.Errorf("the guest knows %q, and jobs are given %q", Idle, plan.IdleCommand)
	}
}

func TestClientOfAHostileGuest(t *testing.T) {
	mux := wire.Mux{}
	List.HandleStream(mux, func(_ context.Context, req ListRequest, s *wire.Stream) error {
		batch := make([]FileInfo, 100)
		batch[0].Path = strings.Repeat("x", req.Depth)
		err := s.Send(wire.None{})
		for err == nil {
			err = s.Send(batch)
		}
		return err
	})
	Stat.Handle(mux, func(context.Context, Path) (FileInfo, error) {
		return FileInfo{}, wire.NotFound.Errorf("\x1b[2J\n")
	})
	Read.HandleStream(mux, func(_ context.Context, _ ReadRequest, s *wire.Stream) error {
		return errors.Join(s.Send(FileInfo{}), s.WriteFrame(wire.Stdout, []byte("half")))
	})
	ours, theirs := net.Pipe()
	go mux.Serve(t.Context(), theirs)
	c := NewClient(wire.NewClient(ours))

	for _, nameLength := range []int{0, 900 << 10} {
		if _, err := c.List(t.Context(), Path{}, nameLength); !errors.Is(err, wire.Limit) {
			t.Errorf("an endless listing gave %v", err)
		}
	}
	if _, err := c.Stat(t.Context(), Path{}); !errors.Is(err, wire.NotFound) || err.Error() != `\x1b[2J\n` {
		t.Errorf("got the error %q", err)
	}
	content, _, err := c.Read(t.Context(), Path{}, 0)
	if err == nil {
		_, err = io.ReadAll(content)
	}
	if !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("half a file gave %v", err)
	}
}
