package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// logReaderTimeout is how long Nomad's log collector gets to open its end.
const logReaderTimeout = time.Minute

// logs are an attempt's standard output and error. Nomad reads each only until its last
// writer has gone, so a plugin that dies with them open spoils them for the attempt.
// They are therefore opened as late as can be, and only once.
type logs struct {
	task *pb.TaskConfig
	sandbox.Stdio
	tried bool
	err   error
}

// open opens both logs. Later calls return what the first did.
func (l *logs) open(ctx context.Context) error {
	if !l.tried {
		l.tried = true
		l.err = l.openBoth(ctx)
	}
	return l.err
}

func (l *logs) openBoth(ctx context.Context) (err error) {
	if err := l.createOpenedMarker(); errors.Is(err, fs.ErrExist) {
		return errors.New("the plugin ended as it was starting the task, and Nomad has stopped reading this attempt's output")
	} else if err != nil {
		return err
	}
	l.Stdout, err = openLog(ctx, l.task.GetAllocDir(), l.task.GetStdoutPath())
	if err != nil {
		return err
	}
	l.Stderr, err = openLog(ctx, l.task.GetAllocDir(), l.task.GetStderrPath())
	return err
}

// createOpenedMarker creates a file, where no task sees it, that tells the next plugin that
// these logs were opened. The error is fs.ErrExist if an earlier plugin has done so.
func (l *logs) createOpenedMarker() error {
	root, err := os.OpenRoot(l.task.GetAllocDir())
	if err != nil {
		return err
	}
	defer root.Close()
	f, err := root.OpenFile(filepath.Join(l.task.GetName(), "private", "paddock-logs-"+sandboxID(l.task.GetId())), os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return f.Close()
}

func (l *logs) close() { _, _ = l.Stdout.Close(), l.Stderr.Close() } // either may be nil

// openLog opens the FIFO from which Nomad collects one of a task's streams.
//
// Tasks of other drivers in the group can write to the FIFO's directory, so
// nothing outside the allocation, and nothing but a FIFO, is accepted.
func openLog(ctx context.Context, allocDir, path string) (*os.File, error) {
	if path == os.DevNull {
		return os.OpenFile(path, os.O_WRONLY, 0)
	}
	root, err := os.OpenRoot(allocDir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	name, err := filepath.Rel(allocDir, path)
	if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(ctx, logReaderTimeout)
	defer cancel()
	for {
		// A blocking open could not be given up if no reader ever came.
		f, err := root.OpenFile(name, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err == nil {
			return blockingFIFO(f)
		} else if !errors.Is(err, syscall.ENXIO) {
			return nil, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("nothing reads %s: is Nomad's logmon running?", path)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// blockingFIFO readies f to be inherited, or closes it.
func blockingFIFO(f *os.File) (*os.File, error) {
	info, err := f.Stat()
	if err == nil && info.Mode().Type() != fs.ModeNamedPipe {
		err = fmt.Errorf("%s is not a FIFO", f.Name())
	}
	if err == nil {
		err = syscall.SetNonblock(int(f.Fd()), false)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}
