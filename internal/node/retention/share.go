package retention

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// SharedDir is in an allocation's directory, where all its tasks can read and write. It has
// the patch and artifacts of each task's latest attempt, at TASK.
const SharedDir = "alloc/data/paddock"

// share makes that copy. It is put together where no task can write, and then moved.
func share(alloc *os.Root, e Entry) error {
	result, _ := record.ReadResult(e.Dir) // without one there is nothing to share
	result.Verifier = nil
	files := result.Files()
	if len(files) == 0 {
		return nil
	}
	draft := path.Join(record.PublicDir, e.Task, ".shared")
	defer alloc.RemoveAll(draft) //nolint:errcheck // it has moved, unless that failed
	if err := alloc.RemoveAll(draft); err != nil {
		return err
	}
	for _, f := range files {
		if err := shareFile(alloc, path.Join(draft, f.Path), f, record.Dir(e.Dir)); err != nil {
			return fmt.Errorf("share %s: %w", f.Path, err)
		}
	}
	return moveShared(alloc, draft, e.Task)
}

func shareFile(alloc *os.Root, name string, f summary.File, from record.Dir) error {
	if err := alloc.MkdirAll(path.Dir(name), 0o755); err != nil {
		return err
	}
	to, err := alloc.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	err = record.CopyFile(to, from, f)
	return errors.Join(err, to.Close())
}

// moveShared goes by descriptors, since a task could swap any part of SharedDir for a link.
func moveShared(alloc *os.Root, draft, task string) error {
	from, err := alloc.Open(path.Dir(draft))
	if err != nil {
		return err
	}
	defer from.Close()
	dir, err := openDirs(alloc, strings.Split(SharedDir, "/"), 0o755, fs.FileInfo.IsDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	to, err := dir.Open(".")
	if err != nil {
		return err
	}
	defer to.Close()
	if err := dir.RemoveAll(task); err != nil {
		return err
	}
	return syscall.Renameat(int(from.Fd()), path.Base(draft), int(to.Fd()), task)
}
