package machine

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A monitor drives a running QEMU over its machine protocol.
type monitor struct {
	qemu    *jail.Process
	memory  plan.Size
	conn    *net.UnixConn
	replies *bufio.Scanner // which bounds each
}

// newMonitor also returns the socket to give to QEMU.
func newMonitor(memory plan.Size) (*monitor, *os.File, error) {
	ours, theirs, err := unixsock.Pair()
	if err != nil {
		return nil, nil, err
	}
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return &monitor{memory: memory, conn: conn.(*net.UnixConn), replies: bufio.NewScanner(conn)}, theirs, nil
}

func (m *monitor) process() *jail.Process { return m.qemu }

// call runs a command, with a file if that is not nil, and decodes its result unless
// that is nil. The monitor is of no more use if ctx ends meanwhile.
func (m *monitor) call(ctx context.Context, command string, arguments object, file *os.File, result any) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	defer context.AfterFunc(ctx, func() { _ = m.conn.Close() })()
	if err := m.exchange(command, arguments, file, result); err != nil {
		return fmt.Errorf("qemu %s: %w", command, cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

func (m *monitor) exchange(command string, arguments object, file *os.File, result any) error {
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
	}{command, arguments})
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	if _, _, err := m.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return err
	}
	for m.replies.Scan() { // past the greeting and any events
		var reply struct {
			Return json.RawMessage
			Error  *struct{ Desc string }
		}
		switch err := json.Unmarshal(m.replies.Bytes(), &reply); {
		case err != nil:
			return err
		case reply.Error != nil:
			return errors.New(reply.Error.Desc)
		case reply.Return != nil && result != nil:
			return json.Unmarshal(reply.Return, result)
		case reply.Return != nil:
			return nil
		}
	}
	return cmp.Or(m.replies.Err(), io.ErrUnexpectedEOF)
}

func (m *monitor) stop(ctx context.Context) error { return m.call(ctx, "stop", nil, nil, nil) }

func (m *monitor) resume(ctx context.Context) error { return m.call(ctx, "cont", nil, nil, nil) }

// migrate starts a migration to or from f.
func (m *monitor) migrate(ctx context.Context, command string, f *os.File) error {
	if err := m.call(ctx, "getfd", object{"fdname": "migration"}, f, nil); err != nil {
		return err
	}
	return m.call(ctx, command, object{"uri": "fd:migration"}, nil, nil)
}

// awaitMigration waits for the end of a migration in either direction.
func (m *monitor) awaitMigration(ctx context.Context) error {
	for ; ; time.Sleep(2 * time.Millisecond) {
		var migration struct {
			Status string
			Error  string `json:"error-desc"`
		}
		if err := m.call(ctx, "query-migrate", nil, nil, &migration); err != nil {
			return err
		}
		switch migration.Status {
		case "completed":
			return nil
		case "failed", "cancelled":
			return fmt.Errorf("qemu's migration %s: %s", migration.Status, migration.Error)
		}
	}
}

// save has QEMU migrate to us, so that it writes no file itself.
func (m *monitor) save(ctx context.Context, dir string) error {
	ours, theirs, err := unixsock.Pair()
	if err != nil {
		return err
	}
	defer ours.Close()
	defer context.AfterFunc(ctx, func() { _ = ours.Close() })()
	err = m.call(ctx, "migrate-set-parameters", object{"max-bandwidth": int64(1) << 40}, nil, nil)
	if err == nil {
		err = m.migrate(ctx, "migrate", theirs)
	}
	if err := errors.Join(err, theirs.Close()); err != nil {
		return err
	}
	err = saveMigration(ours, dir, int64(m.memory))
	_ = ours.Close() // which fails a migration that is not over

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), haltTimeout)
	defer cancel()
	migrationErr := m.awaitMigration(ctx)
	return cmp.Or(err, migrationErr)
}

// restore loads all of a saved VM but its memory, which QEMU has mapped, and starts it.
func (m *monitor) restore(ctx context.Context, dir string) error {
	state, err := os.Open(filepath.Join(dir, machineFile))
	if err != nil {
		return err
	}
	defer state.Close()
	if err := m.migrate(ctx, "migrate-incoming", state); err != nil {
		return err
	}
	if err := m.awaitMigration(ctx); err != nil {
		return err
	}
	return m.resume(ctx)
}
