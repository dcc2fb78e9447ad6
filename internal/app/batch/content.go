package batch

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/policy"
)

// contents remembers what the files that tasks take from this machine held when a run
// began: their workspaces, inputs and verifiers' files. It is safe for concurrent use.
type contents struct {
	request policy.Request

	mu    sync.Mutex
	known map[hash]fingerprint // by source
}

// A fingerprint identifies a source. The hash of its files' sizes and times is quick to
// take, and says when that of their content must be taken again.
type fingerprint struct{ stats, content hash }

// A source is a file or directory that a task is given.
type source struct {
	path string
	// workspace is the whole task, if this is its workspace: the task decides what is left out.
	workspace *trial.Task
	key       hash
}

func (c *contents) sourcesOf(task trial.Task) (sources []source, err error) {
	if task.Harbor != "" {
		return []source{{path: task.Harbor, key: hashOf([]byte(task.Harbor))}}, nil
	}
	sent, files, err := outbound(task, c.request)
	if err != nil {
		return nil, err
	}
	add := func(name string) {
		sources = append(sources, source{path: files[name].Path, key: hashOf([]byte(name))})
	}
	for _, input := range sent.Inputs {
		add(input.Source)
	}
	var hidden []string
	if sent.Verifier != nil {
		hidden = sent.Verifier.Files
	}
	for _, entry := range hidden {
		add(policy.ParseVerifierFile(entry).Source)
	}
	if w := sent.Workspace; w != nil && w.Local != "" {
		sources = append(sources, source{files[w.Local].Path, &task, hashOf(encode([]any{w.Local, hidden}))})
	}
	return sources, nil
}

// digest identifies the content of all of a task's sources, as they were when each was
// first seen. It is empty if the task has none.
func (c *contents) digest(task trial.Task) (string, error) {
	sources, err := c.sourcesOf(task)
	if err != nil || len(sources) == 0 {
		return "", err
	}
	var all []byte
	for _, s := range sources {
		first, known := c.load(s)
		if !known {
			first, _, err = c.read(s, fingerprint{})
			if err != nil {
				return "", err
			}
			c.store(s, first)
		}
		all = append(all, first.content[:]...)
	}
	return hashOf(all).String(), nil
}

// checkUnchanged fails if a source of the task is no longer as [contents.digest] found it.
func (c *contents) checkUnchanged(task trial.Task) error {
	sources, err := c.sourcesOf(task)
	if err != nil {
		return err
	}
	for _, s := range sources {
		first, _ := c.load(s)
		now, newest, err := c.read(s, first)
		if err != nil {
			return err
		}
		if now.content != first.content {
			return fmt.Errorf("%s has changed while the batch ran, most recently at %s, so the trials would not all be given the same: "+
				"undo that and repeat the command, or choose another --out", s.path, newest)
		}
		c.store(s, now)
	}
	return nil
}

func (c *contents) load(s source) (fingerprint, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f, ok := c.known[s.key]
	return f, ok
}

func (c *contents) store(s source, f fingerprint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known[s.key] = f
}

// read returns a source's fingerprint, and the path in it that changed last. It reads no
// content if the sizes and times are those of last.
func (c *contents) read(s source, last fingerprint) (now fingerprint, newest string, err error) {
	top, err := filepath.EvalSymlinks(s.path)
	if err != nil {
		return now, "", err
	}
	tree := hashedTree{top: top, skip: func(string, bool) bool { return false }}
	if s.workspace != nil {
		selected, err := c.openWorkspace(*s.workspace)
		if err != nil {
			return now, "", err
		}
		defer selected.Close()
		tree.commit, tree.skip = strings.Join(selected.Commits(), " "), selected.Skips // the commits stand for all of .git
	}

	var newestAt time.Time
	now.stats, err = tree.hash(func(w io.Writer, path string, info fs.FileInfo) error {
		if info.ModTime().After(newestAt) {
			newest, newestAt = path, info.ModTime()
		}
		_, err := fmt.Fprintln(w, info.Size(), info.ModTime().UnixNano())
		return err
	})
	if err != nil || now.stats == last.stats {
		return last, newest, err
	}
	now.content, err = tree.hash(writeContent)
	return now, newest, err
}

// openWorkspace returns what a sandbox gets of a task's workspace.
func (c *contents) openWorkspace(task trial.Task) (*workspace.Copy, error) {
	sent, files, err := outbound(task, c.request)
	if err != nil {
		return nil, err
	}
	return openWorkspace(context.Background(), sent, files)
}

// A hashedTree is a file or directory, less what is not given to a sandbox.
type hashedTree struct {
	top, commit string
	skip        func(name string, isDir bool) bool
}

// hash covers the name, type and execute permission of each file, and what describe writes of it.
func (t hashedTree) hash(describe func(w io.Writer, path string, info fs.FileInfo) error) (hash, error) {
	sum := sha256.New()
	fmt.Fprintln(sum, t.commit)
	err := filepath.WalkDir(t.top, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, _ := filepath.Rel(t.top, path) // it is inside
		if name != "." && t.skip(name, entry.IsDir()) {
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		fmt.Fprintf(sum, "%q %o\n", name, info.Mode()&(fs.ModeType|0o100))
		return describe(sum, path, info)
	})
	return hash(sum.Sum(nil)), err
}

func writeContent(w io.Writer, path string, info fs.FileInfo) error {
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		target, err := os.Readlink(path)
		fmt.Fprintf(w, "%q\n", target)
		return err
	case 0:
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		fmt.Fprintln(w, info.Size())
		_, err = io.Copy(w, file)
		return err
	}
	return nil
}
