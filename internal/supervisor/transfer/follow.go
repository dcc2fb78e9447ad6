package transfer

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// followInterval is how often both sides of a copy are compared.
	followInterval = time.Second
	// restFactor times as long as a comparison took passes before the next, if that is longer.
	restFactor = 10
)

// A followedCopy is a copy that gets the host's changes while the task runs. If it is shared,
// the host gets the guest's too. Each file goes whole, and the last to arrive stays.
type followedCopy struct {
	sandbox.Copy
	config *sandbox.Config
	// turn is held by whoever uses the rest. It is a channel so that a wait for it can be cancelled.
	turn chan struct{}

	// sent is what both sides last had.
	sent tree
	// onHost and inGuest say how each file looked when it was last dealt with.
	onHost, inGuest map[string]stamp
	// unsent names those that could not be sent then.
	unsent map[string]bool
}

// A stamp changes when a file does, and takes no reading of it.
type stamp struct {
	mode       fs.FileMode
	size, time int64
	target     string // of a link in the guest
}

// Follow keeps the copies up to date while ctx lasts, whenever isRunning says that the guest can
// answer. It tells notify of each file that it cannot send.
func (t *Transfer) Follow(ctx context.Context, guest *wire.Client, isRunning func() bool, notify func(string)) {
	for _, c := range t.followed {
		go func() {
			for rest := followInterval; ctx.Err() == nil; {
				time.Sleep(rest)
				began := time.Now()
				if isRunning() {
					c.withRoot(ctx, func(root *os.Root) {
						if c.isShared() {
							c.pull(ctx, root, interact.NewClient(guest))
						}
						c.push(ctx, root, interact.NewClient(guest), notify)
					})
				}
				rest = min(max(followInterval, restFactor*time.Since(began)), time.Minute)
			}
		}()
	}
}

// Refresh sends the host's changes now, and tries again those that failed. It gives up after a
// minute. The error says that the guest may be left with an old version of some file.
func (t *Transfer) Refresh(ctx context.Context, guest *wire.Client, notify func(string)) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var stale []string
	for _, c := range t.followed {
		c.withRoot(ctx, func(root *os.Root) {
			maps.DeleteFunc(c.onHost, func(name string, _ stamp) bool { return c.unsent[name] })
			c.push(ctx, root, interact.NewClient(guest), notify)
			stale = append(stale, c.stalePaths()...)
		})
	}
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("send the files that have changed: %w", err)
	}
	if len(stale) > 0 {
		return fmt.Errorf("%.200q has changed, and the task still has the old one", slices.Min(stale))
	}
	return nil
}

// stalePaths lists the files that the guest has, and whose new versions could not be sent.
func (c *followedCopy) stalePaths() (paths []string) {
	for name := range c.unsent {
		_, isOnHost := c.onHost[name]
		if _, isInGuest := c.sent[name]; isOnHost && isInGuest {
			paths = append(paths, path.Join(c.To, name))
		}
	}
	return paths
}

// withRoot waits for its turn, and calls use unless ctx ends first or the host has no such directory.
func (c *followedCopy) withRoot(ctx context.Context, use func(*os.Root)) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return
	}
	root, err := c.openRoot()
	if err != nil {
		return
	}
	defer root.Close()
	if ctx.Err() == nil {
		use(root)
	}
}

func (c *followedCopy) openRoot() (*os.Root, error) {
	dir, err := c.Open()
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return os.OpenRoot(tartree.Path(dir.File))
}

// sendAll gives a new guest its copy.
func (c *followedCopy) sendAll(ctx context.Context, guest *wire.Client) error {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	c.sent, c.onHost, c.inGuest, c.unsent = tree{}, map[string]stamp{}, map[string]stamp{}, map[string]bool{}
	source, err := c.Open()
	if err != nil {
		return err
	}
	defer source.Close()
	// This comes first, so that no change falls between it and the archive.
	if root, err := c.openRoot(); err == nil { // or else the archive fails, and says why
		c.onHost, _ = c.scanHost(root)
		_ = root.Close()
	}
	return sendAndRead(ctx, guest, c.config, source, c.To, func(name string, header *tar.Header, content io.Reader) (err error) {
		c.sent[name], err = c.entryOf(header, content)
		c.inGuest[name] = guestStamp(header.FileInfo().Mode(), header.Size, header.ModTime, header.Linkname)
		return err
	})
}

// entryOf is like the function, and also says whether a file is executable or private.
func (c *followedCopy) entryOf(header *tar.Header, content io.Reader) (entry, error) {
	e, err := entryOf(header, content)
	e.executable = e.kind == tar.TypeReg && header.Mode&0o100 != 0
	e.private = isPrivate(header.FileInfo().Mode())
	return e, err
}

// scanHost leaves out sockets, pipes and devices. After an error it has only some of the files.
func (c *followedCopy) scanHost(root *os.Root) (map[string]stamp, error) {
	stamps := map[string]stamp{}
	err := workspace.Tree{Root: root}.Walk(func(name string, file fs.DirEntry) (enter bool, err error) {
		if c.Withholds(name) || c.isCovered(name) {
			return false, nil
		}
		info, err := root.Lstat(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return false, nil
		case err != nil:
			return false, err
		case info.IsDir():
			stamps[name] = stamp{mode: fs.ModeDir}
		case info.Mode().IsRegular(), file.Type() == fs.ModeSymlink:
			stamps[name] = stamp{mode: info.Mode(), size: info.Size(), time: info.Sys().(*syscall.Stat_t).Ctim.Nano()}
		}
		return true, nil
	})
	return stamps, err
}

// isCovered reports whether the guest has a volume, an image or an input at a name, in place of the copy's file.
func (c *followedCopy) isCovered(name string) bool {
	covers := func(dir string) bool {
		return strings.HasPrefix(dir, c.To+"/") && strings.HasPrefix(path.Join(c.To, name)+"/", path.Clean(dir)+"/")
	}
	p := &c.config.Plan
	return slices.ContainsFunc(p.HostVolumes, func(v plan.Volume) bool { return covers(v.Destination) }) ||
		slices.ContainsFunc(p.Storage.NamedVolumes, func(v plan.NamedVolume) bool { return covers(v.Path) }) ||
		slices.ContainsFunc(p.Storage.ImageMounts, func(m plan.ImageMount) bool { return covers(m.Path) }) ||
		slices.ContainsFunc(p.Inputs, func(input plan.Input) bool { return covers(input.Destination) })
}

// push makes in the guest the changes that the host has had. It works as the task's user,
// since the workload may have put links in the way.
func (c *followedCopy) push(ctx context.Context, root *os.Root, guest interact.Client, notify func(string)) {
	now, err := c.scanHost(root)
	if err != nil {
		return // it would look as if files had gone
	}
	// settle reports whether a change has been dealt with, if only by a notice.
	settle := func(name string, err error) bool {
		if ctx.Err() != nil {
			return false
		}
		if err != nil && !c.unsent[name] {
			notify(fmt.Sprintf("%.200q has changed, and the task still has the old one: %.600s", path.Join(c.To, name), err.Error()))
		}
		delete(c.unsent, name)
		if err != nil {
			c.unsent[name] = true
		}
		return true
	}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(c.onHost))) {
		is, exists := now[name]
		if exists && is.mode.IsDir() == c.onHost[name].mode.IsDir() {
			continue
		}
		if settle(name, c.remove(ctx, guest, name, c.onHost[name].mode.IsDir())) {
			delete(c.onHost, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(now)) {
		if was, known := c.onHost[name]; known && was == now[name] {
			continue
		}
		if settle(name, c.sendOne(ctx, root, guest, name)) {
			c.onHost[name] = now[name]
		}
	}
}

// remove takes a file or directory from the guest, unless the guest is where the change began.
func (c *followedCopy) remove(ctx context.Context, guest interact.Client, name string, isDir bool) error {
	if had, ok := c.sent[name]; !ok || had.isDir() != isDir {
		return nil
	}
	if err := guest.Remove(ctx, interact.Path{Path: path.Join(c.To, name)}); err != nil {
		return err
	}
	delete(c.sent, name)
	delete(c.inGuest, name)
	return nil
}

// sendOne replaces a file of the guest in one step, unless that is where its content came from.
func (c *followedCopy) sendOne(ctx context.Context, root *os.Root, guest interact.Client, name string) error {
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	pinned, err := tartree.Pin(dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // as the next scan will find
	} else if err != nil {
		return err
	}
	defer pinned.Close()

	// The file may change between the two readings, so each describes what it has read.
	var read entry
	archiveTo := func(w io.Writer) error {
		archive := func(w io.Writer) error { return sandbox.ArchiveOne(w, pinned, name, int64(c.config.Plan.Limits.Disk)) }
		return screenAndRead(w, c.config, archive, func(_ string, header *tar.Header, content io.Reader) (err error) {
			read, err = c.entryOf(header, content)
			return err
		})
	}
	if err := archiveTo(io.Discard); err != nil || read == c.sent[name] {
		return err
	}
	archive, feed := io.Pipe()
	var feeding sync.WaitGroup
	feeding.Go(func() { feed.CloseWithError(archiveTo(feed)) })
	_, err = guest.Unpack(ctx, interact.Path{Path: c.To}, archive)
	_ = archive.Close()
	feeding.Wait()
	if err == nil {
		c.sent[name] = read
	}
	return err
}
