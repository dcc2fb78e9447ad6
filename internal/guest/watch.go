package guest

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxWatchedDirs is how many directories one watcher covers.
	maxWatchedDirs = 8192
	// maxUnread is the encoded size of the changes that may wait for a watcher's caller.
	maxUnread = 4 * batchSize
	// maxIdle is how long a kept watcher may go unread before a new one can displace it.
	maxIdle = time.Minute
)

// watchers are those that callers have, by ID.
type watchers struct {
	mu    sync.Mutex
	all   map[string]*watcher
	count int
}

// A watcher queues the changes in a directory.
type watcher struct {
	interact.WatchRequest
	inotify *os.File
	wake    chan struct{} // has a value if take may have something new

	// These belong to the thread that runs the watcher.
	actingUser *actingUser
	root       string
	dirs       map[int32]string // by watch descriptor, relative to root

	mu         sync.Mutex
	unread     []interact.Change
	unreadSize int
	err        error // why it stopped
	lastRead   time.Time
}

func (h *interactServer) watch(ctx context.Context, req interact.WatchRequest, s *wire.Stream) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("inotify_init", err)
	}
	w := &watcher{
		WatchRequest: req, inotify: os.NewFile(uintptr(fd), "inotify"),
		wake: make(chan struct{}, 1), dirs: map[int32]string{}, lastRead: time.Now(),
	}
	id, err := h.watchers.add(w)
	if err != nil {
		return errors.Join(err, w.inotify.Close())
	}
	err = w.start(h.workload())
	if err == nil {
		err = s.Send(id)
	}
	if err == nil && req.Keep {
		return nil
	}
	defer h.watchers.remove(id)
	if err != nil {
		return err
	}
	return w.stream(s.UntilHangUp(ctx), s)
}

// stream sends changes as they come.
func (w *watcher) stream(ctx context.Context, s *wire.Stream) error {
	for {
		changes, err := w.take()
		if err != nil {
			return err
		}
		if len(changes) > 0 {
			if err := s.Send(changes); err != nil {
				return err
			}
			continue
		}
		select {
		case <-w.wake:
		case <-ctx.Done():
			return nil
		}
	}
}

func (ws *watchers) add(w *watcher) (id string, err error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for id, old := range ws.all {
		if len(ws.all) >= interact.MaxWatchers && old.isIdle() {
			_ = old.inotify.Close()
			delete(ws.all, id)
		}
	}
	if len(ws.all) >= interact.MaxWatchers {
		return "", wire.Limit.Errorf("the sandbox already has %d watchers, which is the limit: stop one", interact.MaxWatchers)
	}
	ws.count++
	id = "w" + strconv.Itoa(ws.count)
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

func (w *watcher) isIdle() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.Keep && time.Since(w.lastRead) > maxIdle
}

var errOverflow = wire.Limit.Errorf("files changed faster than the changes were read, and some are lost: watch again")

func (w *watcher) report(name string, action interact.Action) error {
	change := interact.Change{Name: name, Action: action}
	if w.Describe && action != interact.Removed && action != interact.Renamed {
		if info, err := w.actingUser.lstat(filepath.Join(w.root, name)); err == nil {
			change.Info = &info
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if last := len(w.unread) - 1; last >= 0 && w.unread[last].Name == name && w.unread[last].Action == action {
		w.unreadSize -= changeSize(w.unread[last]) // as when a long file is written
		w.unread = w.unread[:last]
	}
	if w.unreadSize > maxUnread {
		return errOverflow
	}
	w.unread = append(w.unread, change)
	w.unreadSize += changeSize(change)
	w.notify()
	return nil
}

func changeSize(c interact.Change) int {
	if c.Info != nil {
		return len(c.Name) + encodedSize(*c.Info) + 32
	}
	return len(c.Name) + 32
}

func (w *watcher) notify() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// take returns a batch of changes. After the last it says why the watcher stopped.
func (w *watcher) take() ([]interact.Change, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastRead = time.Now()
	if len(w.unread) == 0 {
		return nil, w.err
	}
	n, taken := 0, 0
	for ; n < len(w.unread) && taken < batchSize; n++ {
		taken += changeSize(w.unread[n])
	}
	batch := slices.Clone(w.unread[:n])
	w.unread = slices.Delete(w.unread, 0, n)
	w.unreadSize -= taken
	return batch, nil
}
