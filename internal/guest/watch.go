package guest

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxWatchedDirs is how many directories one watcher covers.
	maxWatchedDirs = 8192
	// maxUnread is the weight of the changes that may wait for a watcher's caller.
	maxUnread = 4 * batchSize
	// neglected is how long a kept watcher keeps its place without being asked.
	neglected = time.Minute
)

// watchers are those that callers have, by ID.
type watchers struct {
	mu   sync.Mutex
	all  map[string]*watcher
	made int
}

// A watcher queues the changes in a directory.
type watcher struct {
	interact.WatchRequest
	inotify *os.File
	news    chan struct{} // has a value if take may have something new

	// These belong to the thread that runs the watcher.
	visitor *visitor
	root    string
	dirs    map[int32]string // by watch descriptor, relative to root

	mu     sync.Mutex
	unread []interact.Change
	weight int
	err    error // why it stopped
	asked  time.Time
}

func (h *host) watch(ctx context.Context, req interact.WatchRequest, s *wire.Stream) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	w := &watcher{
		WatchRequest: req, inotify: os.NewFile(uintptr(fd), "inotify"),
		news: make(chan struct{}, 1), dirs: map[int32]string{}, asked: time.Now(),
	}
	id, err := h.watchers.add(w)
	if err != nil {
		return errors.Join(err, w.inotify.Close())
	}
	if err = w.start(h.workload()); err == nil {
		err = s.Send(id)
	}
	if err == nil && req.Keep {
		return nil
	}
	defer h.watchers.remove(id)

	for ctx = whileListening(ctx, s); err == nil; {
		var changes []interact.Change
		if changes, err = w.take(); len(changes) > 0 {
			err = s.Send(changes)
		} else if err == nil {
			select {
			case <-w.news:
			case <-ctx.Done():
				return nil
			}
		}
	}
	return err
}

func (ws *watchers) add(w *watcher) (id string, err error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for id, old := range ws.all {
		if len(ws.all) >= interact.MaxWatchers && old.isNeglected() {
			_ = old.inotify.Close()
			delete(ws.all, id)
		}
	}
	if len(ws.all) >= interact.MaxWatchers {
		return "", wire.Limit.Errorf("the sandbox already has %d watchers, which is the limit: stop one", interact.MaxWatchers)
	}
	if ws.all == nil {
		ws.all = map[string]*watcher{}
	}
	ws.made++
	id = "w" + strconv.Itoa(ws.made)
	ws.all[id] = w
	return id, nil
}

func (ws *watchers) remove(id string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.all[id]; w != nil {
		_ = w.inotify.Close()
		delete(ws.all, id)
	}
}

func (ws *watchers) kept(id string) (*watcher, error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.all[id]; w != nil && w.Keep {
		return w, nil
	}
	return nil, wire.NotFound.Errorf("no watcher has the ID %q", id)
}

func (ws *watchers) changes(_ context.Context, id string) ([]interact.Change, error) {
	w, err := ws.kept(id)
	if err != nil {
		return nil, err
	}
	return w.take()
}

func (ws *watchers) unwatch(_ context.Context, id string) (wire.None, error) {
	_, err := ws.kept(id)
	if err == nil {
		ws.remove(id)
	}
	return wire.None{}, err
}

func (w *watcher) isNeglected() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.Keep && time.Since(w.asked) > neglected
}

// start returns once changes are noticed. They are until inotify is closed.
func (w *watcher) start(in *workload) error {
	ready := make(chan error, 2)
	go func() {
		err := in.as(w.User, func(v *visitor) error {
			w.visitor, w.root = v, v.resolve(w.Path.Path)
			err := w.cover(".")
			if err == nil && w.Recursive {
				err = w.discover(".", false)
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

// cover watches one directory.
func (w *watcher) cover(name string) error {
	mask := uint32(unix.IN_CREATE | unix.IN_MODIFY | unix.IN_DELETE | unix.IN_MOVE | unix.IN_ATTRIB | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK)
	if name != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	path := filepath.Join(w.root, name)
	return control(w.inotify, func(fd int) error {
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

// discover covers the directories in one that is covered. If it is new, what is
// in it came too soon to be noticed, and is reported now.
func (w *watcher) discover(dir string, isNew bool) error {
	names, err := readDir(filepath.Join(w.root, dir), interact.MaxEntries)
	for i := 0; err == nil && i < len(names); i++ {
		name := filepath.Join(dir, names[i])
		stat, statErr := os.Lstat(filepath.Join(w.root, name))
		switch {
		case statErr != nil: // it has gone
		case stat.IsDir():
			err = w.descend(name, isNew, isNew)
		case isNew:
			if err = w.report(name, interact.Created); err == nil && stat.Mode().IsRegular() && stat.Size() > 0 {
				err = w.report(name, interact.Written)
			}
		}
	}
	return err
}

// descend covers a directory before it announces it, so that whoever hears of it misses
// nothing in it. It passes over one that has gone, or is not for the user to read.
func (w *watcher) descend(dir string, announce, isNew bool) error {
	err := w.cover(dir)
	if announce {
		if err := w.report(dir, interact.Created); err != nil {
			return err
		}
	}
	if err == nil {
		err = w.discover(dir, isNew)
	}
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}

// uncover forgets a directory that has moved, and those in it.
func (w *watcher) uncover(name string) {
	for descriptor, dir := range w.dirs {
		if dir == name || strings.HasPrefix(dir, name+"/") {
			delete(w.dirs, descriptor)
			_ = control(w.inotify, func(fd int) error {
				_, err := unix.InotifyRmWatch(fd, uint32(descriptor))
				return err
			})
		}
	}
}

func (w *watcher) run() error {
	for buf := make([]byte, 16<<10); ; {
		n, err := w.inotify.Read(buf)
		for events := buf[:n]; err == nil && len(events) > 0; {
			var event unix.InotifyEvent
			if _, err = binary.Decode(events, binary.NativeEndian, &event); err == nil {
				events = events[unix.SizeofInotifyEvent:]
				err = w.handle(event, unix.ByteSliceToString(events[:event.Len]))
				events = events[event.Len:]
			}
		}
		if err != nil {
			return err
		}
	}
}

var errOverflow = wire.Limit.Errorf("files changed faster than the changes were read, and some are lost: watch again")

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
	switch name = filepath.Join(dir, name); {
	case is(unix.IN_CREATE|unix.IN_MOVED_TO) && is(unix.IN_ISDIR) && w.Recursive:
		return w.descend(name, true, is(unix.IN_CREATE))
	case is(unix.IN_CREATE | unix.IN_MOVED_TO):
		return w.report(name, interact.Created)
	case is(unix.IN_MOVED_FROM):
		if is(unix.IN_ISDIR) {
			w.uncover(name)
		}
		return w.report(name, interact.Renamed)
	case is(unix.IN_DELETE):
		return w.report(name, interact.Removed)
	case is(unix.IN_MODIFY):
		return w.report(name, interact.Written)
	}
	return w.report(name, interact.Chmoded)
}

func (w *watcher) report(name string, action interact.Action) error {
	change := interact.Change{Name: name, Action: action}
	if w.Describe && action != interact.Removed && action != interact.Renamed {
		if info, err := w.visitor.lstat(filepath.Join(w.root, name)); err == nil {
			change.Info = &info
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if last := len(w.unread) - 1; last >= 0 && w.unread[last].Name == name && w.unread[last].Action == action {
		w.weight -= changeWeight(w.unread[last]) // as when a long file is written
		w.unread = w.unread[:last]
	}
	if w.weight > maxUnread {
		return errOverflow
	}
	w.unread, w.weight = append(w.unread, change), w.weight+changeWeight(change)
	w.notify()
	return nil
}

func changeWeight(c interact.Change) int {
	if c.Info != nil {
		return len(c.Name) + weight(*c.Info) + 32
	}
	return len(c.Name) + 32
}

func (w *watcher) notify() {
	select {
	case w.news <- struct{}{}:
	default:
	}
}

// take returns a batch of changes. After the last it says why the watcher stopped.
func (w *watcher) take() ([]interact.Change, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.asked = time.Now()
	if len(w.unread) == 0 {
		return nil, w.err
	}
	n, taken := 0, 0
	for ; n < len(w.unread) && taken < batchSize; n++ {
		taken += changeWeight(w.unread[n])
	}
	batch := slices.Clone(w.unread[:n])
	w.unread, w.weight = slices.Delete(w.unread, 0, n), w.weight-taken
	return batch, nil
}
