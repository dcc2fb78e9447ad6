// Package interact is how a caller outside works in a running sandbox: with processes
// that outlive the caller, with files, and with the ports of the guest's loopback.
//
// It is the part of the control protocol that a supervisor audits and passes on to its
// guest agent. The agent holds all the state, which therefore survives its callers and
// is part of a snapshot of memory. As in package control, operations and fields may be
// added, but never changed.
//
// Whatever a [Client] returns comes from the guest. Its size is bounded and errors are
// printable, but names and contents are the workload's.
package interact

import (
	"context"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Idle is the whole command line of a task that runs nothing, and waits for any signal.
// It needs nothing of the image, and is no process that the workload could kill.
const Idle = "paddock:idle"

// The operations on processes.
const (
	// Start is followed by the frames of package process. The end of the stream's input, and
	// of the stream, matter only with KillOnDisconnect.
	Start wire.Op[Command, ProcessInfo] = "process.start"
	// Attach goes on like Start.
	Attach    wire.Op[AttachRequest, Attached]  = "process.attach"
	Processes wire.Op[wire.None, []ProcessInfo] = "process.list"
	// Input answers once the process has room for the data.
	Input  wire.Op[InputRequest, wire.None]  = "process.input"
	Signal wire.Op[SignalRequest, wire.None] = "process.signal"
	Resize wire.Op[ResizeRequest, wire.None] = "process.resize"
)

// The operations on files.
const (
	Stat   wire.Op[Path, FileInfo]        = "file.stat"
	Mkdir  wire.Op[Path, FileInfo]        = "file.mkdir"
	Move   wire.Op[MoveRequest, FileInfo] = "file.move"
	Remove wire.Op[Path, wire.None]       = "file.remove"
	// SetAttributes follows a symbolic link.
	SetAttributes wire.Op[AttributesRequest, FileInfo] = "file.set-attributes"
	// List is followed by slices of FileInfo, of which the last is empty.
	List wire.Op[ListRequest, wire.None] = "file.list"
	// Read is followed by the content in Stdout frames, and Pack by a tar archive.
	Read wire.Op[ReadRequest, FileInfo] = "file.read"
	Pack wire.Op[Path, FileInfo]        = "file.pack"
	// Write is followed by the content in Stdin frames, and Unpack by a tar archive.
	// Both end with a FileInfo.
	Write  wire.Op[Path, wire.None] = "file.write"
	Unpack wire.Op[Path, wire.None] = "file.unpack"
	// Watch answers with the watcher's ID. Unless the watcher is kept, it goes on
	// with slices of Change.
	Watch   wire.Op[WatchRequest, string] = "file.watch"
	Changes wire.Op[string, []Change]     = "file.changes"
	Unwatch wire.Op[string, wire.None]    = "file.unwatch"
)

// Dial connects to a TCP port of the guest's loopback. It is followed by Stdin frames
// to the port and Stdout frames from it, each ended by an empty one.
const Dial wire.Op[uint16, wire.None] = "dial"

// Forward passes all the operations to another peer, as [wire.Op.Forward] does.
func Forward(m wire.Mux, to *wire.Client, permit func() error) {
	for _, op := range []interface {
		Forward(wire.Mux, *wire.Client, func() error)
	}{
		Start, Attach, Processes, Input, Signal, Resize,
		Stat, Mkdir, Move, Remove, SetAttributes, List, Read, Pack, Write, Unpack, Watch, Changes, Unwatch, Dial,
		BeginStep, Export, Import,
	} {
		op.Forward(m, to, permit)
	}
}

// Check refuses a request that no sandbox could satisfy. The agent relies on it.
func Check(request any) error {
	if r, ok := request.(interface{ check() error }); ok {
		return r.check()
	}
	return nil
}

// A Client works in one sandbox. It is safe for concurrent use. What its methods
// return lasts until it is closed, or until their context ends.
type Client struct{ supervisor *wire.Client }

// NewClient borrows a connection to a sandbox's supervisor.
func NewClient(supervisor *wire.Client) Client { return Client{supervisor} }

func call[Request, Response any](ctx context.Context, c Client, op wire.Op[Request, Response], req Request) (Response, error) {
	resp, s, err := open(ctx, c, op, req)
	if err == nil {
		_ = s.Close()
	}
	return resp, err
}

// A stream is closed at the end of its context.
type stream struct {
	*wire.Stream
	ctx    context.Context
	stop   func() bool
	stdout io.Reader
}

func open[Request, Response any](ctx context.Context, c Client, op wire.Op[Request, Response], req Request) (Response, *stream, error) {
	if err := Check(req); err != nil { // a request too large for a frame would get a worse error
		var none Response
		return none, nil, err
	}
	resp, s, err := op.Open(ctx, c.supervisor, req)
	if err != nil {
		return resp, nil, err
	}
	return resp, &stream{s, ctx, context.AfterFunc(ctx, func() { _ = s.Close() }), s.Reader(wire.Stdout)}, nil
}

func (s *stream) Close() error {
	s.stop()
	return s.Stream.Close()
}

// cause replaces a stream's error with the reason why its context ended, if it has.
func (s *stream) cause(err error) error {
	if err != nil && s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	return err
}

func (s *stream) receive(v any) error {
	err := s.Receive(v)
	if err == io.EOF { //nolint:errorlint // never wrapped
		err = io.ErrUnexpectedEOF
	}
	return s.cause(err)
}

// Read reads the stream's Stdout frames.
func (s *stream) Read(p []byte) (int, error) {
	n, err := s.stdout.Read(p)
	return n, s.cause(err)
}
