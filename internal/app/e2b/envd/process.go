package envd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// timeoutGrace lets a caller's own timeout fire before its command is killed, since that is
// the error that the caller expects.
const timeoutGrace = 250 * time.Millisecond

func (c call) start(ctx context.Context, req *pb.StartRequest, out *sender[pb.ProcessResponse]) error {
	config := req.GetProcess()
	if config.GetCmd() == "" {
		return wire.Invalid.Errorf("no command was given")
	}
	command := interact.Command{
		Argv: append([]string{config.GetCmd()}, config.GetArgs()...), Env: map[string]string{},
		Dir: c.path(config.GetCwd()).Path, User: cmp.Or(c.user, c.User), Tag: req.GetTag(), Stdin: req.Stdin == nil || req.GetStdin(),
	}
	maps.Copy(command.Env, c.Env)
	maps.Copy(command.Env, config.GetEnvs())
	if req.Pty != nil {
		size, err := sizeOf(req.GetPty())
		if err != nil {
			return err
		}
		command.Terminal = &size
	}
	// As at E2B, the timeout of the call is the command's too, even if the caller disconnects.
	if deadline, ok := ctx.Deadline(); ok {
		command.Timeout = max(time.Until(deadline), 0) + timeoutGrace
	}

	p, err := c.Guest.Start(ctx, command)
	if errors.Is(err, wire.NoCommand) && config.GetCmd() == "/bin/bash" {
		return fmt.Errorf("%w: the SDKs run commands with bash, so use an image that has it", err)
	}
	if err != nil {
		return err
	}
	return c.follow(ctx, p, out)
}

// connect replays all the output that is kept, since a new handle has seen none of it.
func (c call) connect(ctx context.Context, req *pb.ProcessRequest, out *sender[pb.ProcessResponse]) error {
	p, err := c.Guest.Attach(ctx, selector(req.GetProcess()), 0)
	if err != nil {
		return err
	}
	return c.follow(ctx, p, out)
}

// follow sends a process's events until its end.
func (c call) follow(ctx context.Context, p *interact.Process, out *sender[pb.ProcessResponse]) error {
	defer p.Close()
	send := func(e *pb.Event) error { return out.send(&pb.ProcessResponse{Event: e}) }
	if err := send(&pb.Event{Kind: &pb.Event_Start_{Start: &pb.Event_Start{Pid: uint32(p.PID)}}}); err != nil {
		return err
	}
	sendData := func(data *pb.Event_Data) error { return send(&pb.Event{Kind: &pb.Event_Data_{Data: data}}) }
	stdio := process.IO{
		Stdout: writer(func(b []byte) error { return sendData(&pb.Event_Data{Output: &pb.Event_Data_Stdout{Stdout: b}}) }),
		Stderr: writer(func(b []byte) error { return sendData(&pb.Event_Data{Output: &pb.Event_Data_Stderr{Stderr: b}}) }),
	}
	if p.Terminal {
		stdio.Stdout = writer(func(b []byte) error { return sendData(&pb.Event_Data{Output: &pb.Event_Data_Pty{Pty: b}}) })
	}

	stop := out.keepAlive(c.header, &pb.ProcessResponse{Event: &pb.Event{Kind: &pb.Event_Keepalive{Keepalive: &emptypb.Empty{}}}})
	exit, err := p.Wait(stdio)
	stop()
	if err != nil {
		return err
	}
	if exit.Signal == int(syscall.SIGKILL) {
		// The end of the sandbox kills its commands too. That is no exit status of theirs,
		// and the SDKs raise a time-out for it.
		if _, err := c.Guest.Processes(ctx); err != nil {
			return wire.Ended.Errorf("the command had not ended")
		}
	}
	return send(&pb.Event{Kind: &pb.Event_End_{End: endOf(exit)}})
}

type writer func([]byte) error

func (write writer) Write(p []byte) (int, error) {
	if err := write(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func endOf(exit process.Exit) *pb.Event_End {
	end := &pb.Event_End{ExitCode: int32(exit.Code), Exited: exit.Signal == 0, Status: fmt.Sprint("exit status ", exit.Code)}
	if exit.Signal != 0 {
		end.Status = "signal: " + syscall.Signal(exit.Signal).String()
	}
	if exit.Code != 0 {
		end.Error = &end.Status
	}
	return end
}

func selector(s *pb.Selector) interact.Selector {
	return interact.Selector{PID: int(s.GetPid()), Tag: s.GetTag()}
}

func sizeOf(terminal *pb.Terminal) (process.Size, error) {
	rows, cols := terminal.GetSize().GetRows(), terminal.GetSize().GetCols()
	if max(rows, cols) > math.MaxUint16 {
		return process.Size{}, wire.Invalid.Errorf("a terminal has at most %d rows and columns", math.MaxUint16)
	}
	return process.Size{Rows: uint16(rows), Cols: uint16(cols)}, nil
}

func (c call) list(ctx context.Context, _ *emptypb.Empty) (*pb.ProcessList, error) {
	all, err := c.Guest.Processes(ctx)
	list := new(pb.ProcessList)
	for _, p := range all {
		if p.Exit != nil || len(p.Argv) == 0 {
			continue
		}
		entry := &pb.ProcessList_Process{Pid: uint32(p.PID), Config: &pb.Command{Cmd: p.Argv[0], Args: p.Argv[1:], Envs: p.Env, Cwd: &p.Dir}}
		if p.Tag != "" {
			entry.Tag = &p.Tag
		}
		list.Processes = append(list.Processes, entry)
	}
	return list, err
}

func (c call) update(ctx context.Context, req *pb.UpdateRequest) (*emptypb.Empty, error) {
	size, err := sizeOf(req.GetPty())
	if err == nil && req.Pty != nil {
		err = c.Guest.Resize(ctx, selector(req.GetProcess()), size)
	}
	return &emptypb.Empty{}, err
}

func (c call) input(ctx context.Context, to *pb.Selector, input *pb.Input) error {
	data := input.GetStdin()
	if data == nil {
		data = input.GetPty()
	}
	return c.Guest.Input(ctx, selector(to), data)
}

func (c call) sendInput(ctx context.Context, req *pb.InputRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, c.input(ctx, req.GetProcess(), req.GetInput())
}

func (c call) streamInput(ctx context.Context, in *connect.ClientStream[pb.StreamInputRequest]) (*emptypb.Empty, error) {
	var to *pb.Selector
	for in.Receive() {
		if in.Msg().GetKeepalive() != nil {
			continue
		}
		if start := in.Msg().GetStart(); start != nil {
			to = start.GetProcess()
		}
		// Writing nothing, at the start, shows whether the process exists.
		if err := c.input(ctx, to, in.Msg().GetData().GetInput()); err != nil {
			return nil, err
		}
	}
	return &emptypb.Empty{}, in.Err()
}

func (c call) sendSignal(ctx context.Context, req *pb.SignalRequest) (*emptypb.Empty, error) {
	signal, err := process.ParseSignal(fmt.Sprint(int32(req.GetSignal())))
	if err != nil {
		return nil, wire.Invalid.Errorf("there is no signal %d", req.GetSignal())
	}
	return &emptypb.Empty{}, c.Guest.Signal(ctx, selector(req.GetProcess()), signal)
}

func (c call) closeStdin(ctx context.Context, req *pb.ProcessRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, c.Guest.CloseStdin(ctx, selector(req.GetProcess()))
}
