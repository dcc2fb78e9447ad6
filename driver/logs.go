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
)

// logReaderPatience is how long Nomad's log collector gets to open its end.
const logReaderPatience = time.Minute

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

	ctx, cancel := context.WithTimeout(ctx, logReaderPatience)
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
