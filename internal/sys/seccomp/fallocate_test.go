package seccomp

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

func TestFallocateIsSkippedOnOneFileOnly(t *testing.T) {
	const size = 1 << 16
	full := bytes.Repeat([]byte{1}, size)
	open := func(mode int) *os.File {
		path := filepath.Join(t.TempDir(), "file")
		writeErr := os.WriteFile(path, full, 0o600)
		f, err := os.OpenFile(path, mode, 0)
		if err := errors.Join(writeErr, err); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = f.Close() })
		return f
	}
	memory, layer, disk := open(os.O_RDONLY), open(os.O_RDONLY), open(os.O_RDWR)
	info, err := memory.Stat()
	if err != nil {
		t.Fatal(err)
	}

	err = thread.Do(func() error {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return err
		}
		if err := SkipFallocate(info); err != nil {
			return err
		}
		for name, c := range map[string]struct {
			file    *os.File
			err     error
			content []byte
		}{
			"the skipped file":       {memory, nil, full},
			"another read-only file": {layer, unix.EBADF, full},
			"a writable file":        {disk, nil, make([]byte, size)},
		} {
			err := unix.Fallocate(int(c.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size)
			if !errors.Is(err, c.err) {
				t.Errorf("a hole in %s: got %v, want %v", name, err, c.err)
			}
			if content, err := os.ReadFile(c.file.Name()); !bytes.Equal(content, c.content) {
				t.Errorf("%s has the wrong content: %v", name, err)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
