package driver

import (
	"context"
	"io"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// An execStream asks for one command, and keeps its standard error.
type execStream struct {
	pb.Driver_ExecTaskStreamingServer
	setup  *pb.ExecInput_Setup
	stderr []byte
}

func (*execStream) Context() context.Context { return context.Background() }

func (s *execStream) Recv() (*pb.ExecInput, error) {
	if s.setup == nil {
		return nil, io.EOF
	}
	in := &pb.ExecInput{Setup: s.setup}
	s.setup = nil
	return in, nil
}

func (s *execStream) Send(out *pb.ExecOutput) error {
	s.stderr = append(s.stderr, out.GetStderr().GetData()...)
	return nil
}

func TestEveryControlStreamIsToldWhyItIsRefused(t *testing.T) {
	d, err := configured(t, object{"state_dir": t.TempDir()})
	must(t, err)
	for _, c := range []struct {
		argv []string
		told bool
	}{{[]string{control.Command}, true}, {[]string{control.Command, "more"}, true}, {[]string{"sh"}, false}, {nil, false}} {
		stream := &execStream{setup: &pb.ExecInput_Setup{TaskId: "absent", Command: c.argv}}
		err := d.ExecTaskStreaming(stream)
		if told := len(stream.stderr) > 0; err == nil || told != c.told {
			t.Errorf("%q gave %v, and %q on standard error", c.argv, err, stream.stderr)
		}
	}
}
