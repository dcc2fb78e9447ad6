package transfer

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// isShared reports whether the host takes the guest's changes. A set-up is not the task, and writes nothing back.
func (c *followedCopy) isShared() bool { return c.Shared && c.config.SaveAs == nil }

// destination gives each of the group's tasks a place of its own for incoming files.
func (c *followedCopy) destination(root *os.Root) destination {
	return destination{root: root, incoming: sandbox.IncomingPrefix + "-" + c.config.ID, shared: true}
}

// resultsDir, in a group's directory, is where the node puts each task's patch and artifacts.
const resultsDir = "data/paddock"

// isNodes reports whether only the node may change a name. Later tasks take what is there for
// work that has been collected and checked.
func (d destination) isNodes(name string) bool {
	return d.shared && strings.HasPrefix(name, resultsDir+"/")
}

// checkShareable keeps a task from forging its group's logs, and from getting in the node's way.
func checkShareable(name string, e entry) error {
	log, isInLogs := strings.CutPrefix(name, sandbox.LogsDir+"/")
	switch {
	case isInLogs && (strings.Contains(log, ".stdout") || strings.Contains(log, ".stderr")):
		return errors.New("such names are kept for the tasks' output")
	case !e.isDir() && (name == sandbox.LogsDir || name == "data" || name == resultsDir):
		return errors.New("it must stay a directory")
	}
	return nil
}

// isPrivate reports whether a file or a directory is closed to all but its owner.
func isPrivate(mode fs.FileMode) bool { return (mode.IsRegular() || mode.IsDir()) && mode&0o077 == 0 }

// withPrivacy closes permissions to all but the owner, or else opens them to readers if they were closed.
func withPrivacy(mode fs.FileMode, private bool) fs.FileMode {
	switch {
	case private:
		return mode &^ 0o077
	case mode&0o077 == 0:
		return mode | 0o044 | mode&0o100>>3 | mode&0o100>>6
	}
	return mode
}

func guestStamp(mode fs.FileMode, size int64, modified time.Time, target string) stamp {
	if !mode.IsRegular() {
		return stamp{mode: mode & (fs.ModeType | fs.ModePerm), target: target}
	}
	return stamp{mode: mode.Perm(), size: size, time: modified.UnixNano()}
}

// pull makes on the host the changes that a running guest has had. It passes over whatever
// fails, since writeBack tries that again and reports it.
func (c *followedCopy) pull(ctx context.Context, root *os.Root, guest interact.Client) {
	const depth = 128
	ctx, cancel := withCollectTimeout(ctx)
	defer cancel()
	files, err := guest.List(ctx, interact.Path{Path: c.To}, depth)
	if err != nil {
		return
	}
	now := map[string]stamp{}
	for _, f := range files {
		name, isInside := strings.CutPrefix(f.Path, c.To+"/")
		if isInside && workspace.IsPlain(name) && !path.IsAbs(name) && !c.isCovered(name) {
			now[name] = guestStamp(f.Mode, f.Size, f.Modified, f.Target)
		}
	}
	if maps.Equal(now, c.inGuest) {
		return
	}
	to := c.destination(root)
	_ = to.stage(func(incoming *os.Root) error {
		left := c.fetch(ctx, guest, now, incoming)
		to.merge(c.sent, maps.Clone(left), func(name string, _ error) {
			delete(left, name)
			if had, ok := c.sent[name]; ok {
				left[name] = had
			}
		})
		c.sent, c.inGuest = left, now
		return nil
	})
}

// fetch stores the regular files that have changed in incoming, and describes the guest's copy
// as far as it has got that. It takes the others out of now. Whatever the guest claims, the host
// never holds more for it than the disk limit.
func (c *followedCopy) fetch(ctx context.Context, guest interact.Client, now map[string]stamp, incoming *os.Root) tree {
	left, room := maps.Clone(c.sent), int64(c.config.Plan.Limits.Disk)
	for name, e := range c.sent {
		room -= e.size
		if _, exists := now[name]; !exists && !c.isCovered(name) && c.isGone(ctx, guest, name) {
			delete(left, name)
		}
	}
	for name, is := range now {
		was, known := c.inGuest[name]
		_, isKept := left[name]
		switch {
		case known && was == is:
		case !isKept && len(left) >= workspace.MaxFiles, is.size < 0, is.size > room+left[name].size:
			delete(now, name)
		case is.mode.IsDir():
			left[name] = entry{kind: tar.TypeDir, private: isPrivate(is.mode)}
		case is.mode.Type() == fs.ModeSymlink:
			left[name] = entry{kind: tar.TypeSymlink, content: is.target}
		case is.mode.IsRegular():
			e, err := c.fetchFile(ctx, guest, name, is, incoming)
			if err != nil {
				delete(now, name)
				continue
			}
			room -= max(0, e.size-left[name].size)
			left[name] = e
		}
	}
	return left
}

// isGone tells a file that has been removed from one that a listing has only missed, as it does
// those in a directory that the task's user may not read.
func (c *followedCopy) isGone(ctx context.Context, guest interact.Client, name string) bool {
	_, err := guest.Stat(ctx, interact.Path{Path: path.Join(c.To, name)})
	return !errors.Is(err, wire.Permission)
}

func (c *followedCopy) fetchFile(ctx context.Context, guest interact.Client, name string, is stamp, incoming *os.Root) (entry, error) {
	content, _, err := guest.Read(ctx, interact.Path{Path: path.Join(c.To, name)}, 0)
	if err != nil {
		return entry{}, err
	}
	defer content.Close()
	sum, err := workspace.Tree{Root: incoming}.Create(name, io.LimitReader(content, is.size))
	return entry{kind: tar.TypeReg, content: sum, size: is.size, executable: is.mode&0o100 != 0, private: isPrivate(is.mode)}, err
}

// collect calls writeBack. A task that did not end by itself has failed already, and its guest may
// be dead or stuck. So that gets little time, and the task keeps the status that says what happened.
func (c *followedCopy) collect(ctx context.Context, guest *wire.Client, result *record.Result) {
	if result.Outcome == record.Exited {
		if err := c.writeBack(ctx, guest, result); err != nil {
			result.OmitAfter("the changes to "+c.To, err)
		}
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := c.writeBack(ctx, guest, result); err != nil {
		result.Note("its last changes to " + c.To + ", if any, are missing")
	}
}

// writeBack makes the changes that pull has not, once the workload is dead. If the host's
// directory has gone, so has everybody who could want them.
func (c *followedCopy) writeBack(ctx context.Context, guest *wire.Client, result *record.Result) error {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	root, err := c.openRoot()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer root.Close()
	return c.destination(root).writeBack(ctx, guest, c.To, c.sent, c.isCovered, c.config.Plan.Limits.Disk, result)
}
