package guest

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// start returns once the watches are in place. The watcher runs until inotify is closed.
func (w *watcher) start(in *workload) error {
	ready := make(chan error, 2)
	go func() {
		err := in.asUser(w.User, func(c *actingUser) error {
			w.actingUser, w.root = c, c.resolve(w.Path.Path)
			err := w.addWatch(".")
			if err == nil && w.Recursive {
				err = w.watchChildren(".", false)
			}
			if err != nil {
				return err
			}
			ready <- nil
			return w.run()
		})
		ready <- err
		_ = w.inotify.Close()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.err = err
		w.notify()
	}()
	return <-ready
}

// addWatch watches one directory.
func (w *watcher) addWatch(name string) error {
	mask := uint32(unix.IN_CREATE | unix.IN_MODIFY | unix.IN_DELETE | unix.IN_MOVE | unix.IN_ATTRIB | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK)
	if name != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	path := filepath.Join(w.root, name)
	return withFD(w.inotify, func(fd int) error {
		descriptor, err := unix.InotifyAddWatch(fd, path, mask)
		if errors.Is(err, unix.ENOSPC) || len(w.dirs) >= maxWatchedDirs {
			return wire.Limit.Errorf("%s has too many directories to watch: the limit is at most %d", w.root, maxWatchedDirs)
		} else if err != nil {
			return &fs.PathError{Op: "watch", Path: path, Err: err}
		}
		w.dirs[int32(descriptor)] = name
		return nil
	})
}

// watchChildren watches the directories in one that is watched. If that is new, its files
// were created before the watch was, and so are reported now.
func (w *watcher) watchChildren(dir string, isNew bool) error {
	names, err := readDir(filepath.Join(w.root, dir), interact.MaxEntries)
	if err != nil {
		return err
	}
	for _, name := range names {
		name = filepath.Join(dir, name)
		stat, statErr := os.Lstat(filepath.Join(w.root, name))
		switch {
		case statErr != nil: // it has gone
		case stat.IsDir():
			err = w.watchSubdir(name, isNew, isNew)
		case isNew:
			err = w.report(name, interact.Created)
			if err == nil && stat.Mode().IsRegular() && stat.Size() > 0 {
				err = w.report(name, interact.Written)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// watchSubdir watches a directory before it announces it, so that a caller who hears of it
// misses nothing in it. It skips one that has gone, or that the user cannot read.
func (w *watcher) watchSubdir(dir string, announce, isNew bool) error {
	err := w.addWatch(dir)
	if announce {
		if err := w.report(dir, interact.Created); err != nil {
			return err
		}
	}
	if err == nil {
		err = w.watchChildren(dir, isNew)
	}
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}

// removeWatches forgets a directory that has moved, and those in it.
func (w *watcher) removeWatches(name string) {
	for descriptor, dir := range w.dirs {
		if dir == name || strings.HasPrefix(dir, name+"/") {
			delete(w.dirs, descriptor)
			_ = withFD(w.inotify, func(fd int) error {
				_, err := unix.InotifyRmWatch(fd, uint32(descriptor))
				return err
			})
		}
	}
}

func (w *watcher) run() error {
	buf := make([]byte, 16<<10)
	for {
		n, err := w.inotify.Read(buf)
		if err != nil {
			return err
		}
		for events := buf[:n]; len(events) > 0; {
			var event unix.InotifyEvent
			if _, err := binary.Decode(events, binary.NativeEndian, &event); err != nil {
				return err
			}
			events = events[unix.SizeofInotifyEvent:]
			if err := w.handle(event, unix.ByteSliceToString(events[:event.Len])); err != nil {
				return err
			}
			events = events[event.Len:]
		}
	}
}

func (w *watcher) handle(event unix.InotifyEvent, name string) error {
	is := func(mask uint32) bool { return event.Mask&mask != 0 }
	dir, known := w.dirs[event.Wd]
	switch {
	case is(unix.IN_Q_OVERFLOW):
		return errOverflow
	case is(unix.IN_IGNORED) && dir == ".":
		return wire.NotFound.Errorf("the watched directory %s was removed", w.root)
	case is(unix.IN_IGNORED):
		delete(w.dirs, event.Wd)
		return nil
	case !known || name == "": // a directory's own changes are reported by its parent
		return nil
	}
	name = filepath.Join(dir, name)
	switch {
	case is(unix.IN_CREATE|unix.IN_MOVED_TO) && is(unix.IN_ISDIR) && w.Recursive:
		return w.watchSubdir(name, true, is(unix.IN_CREATE))
	case is(unix.IN_CREATE | unix.IN_MOVED_TO):
		return w.report(name, interact.Created)
	case is(unix.IN_MOVED_FROM):
		if is(unix.IN_ISDIR) {
			w.removeWatches(name)
		}
		return w.report(name, interact.Renamed)
	case is(unix.IN_DELETE):
		return w.report(name, interact.Removed)
	case is(unix.IN_MODIFY):
		return w.report(name, interact.Written)
	}
	return w.report(name, interact.Chmoded)
}
