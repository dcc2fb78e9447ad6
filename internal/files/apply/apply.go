// Package apply puts a hostile patch on a new branch of a user's repository. It works in
// an index of its own, so the user's files, index and branches stay as they are, and
// nothing of the patch reaches the disk as a file unless a new work tree is asked for.
package apply

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
)

// A Patch is one that package patch has read in full.
type Patch struct {
	text    []byte
	Changes []patch.Header
}

// Parse refuses all that Paddock would not have written: paths in .git or outside the
// tree, submodules, renames and other kinds of patch.
func Parse(text []byte) (Patch, error) {
	p := Patch{text: text}
	err := patch.NewReader(bytes.NewReader(text)).Each(func(h patch.Header) error {
		p.Changes = append(p.Changes, h)
		return nil
	})
	return p, err
}

// Options say where a patch goes.
type Options struct {
	// Dir is in the repository.
	Dir string
	// Commit is the one that the workspace started from. Without one, the patch is taken
	// to be of Dir, and goes on HEAD.
	Commit string
	// Base replaces either as the start of the branch.
	Base            string
	Branch, Message string
	// Worktree, if set, is a new directory in which to check the branch out.
	Worktree    string
	SkipFlagged bool
}

// Apply makes the branch.
func (p Patch) Apply(ctx context.Context, o Options) error {
	r, prefix, err := openRepo(ctx, o.Dir)
	if err != nil {
		return err
	}
	if o.Commit != "" {
		prefix = ""
	}
	base, err := r.base(o)
	if err != nil {
		return err
	}
	if o.Worktree != "" {
		o.Worktree, err = filepath.Abs(o.Worktree)
		if err != nil {
			return err
		}
		if entries, _ := os.ReadDir(o.Worktree); len(entries) > 0 {
			return fmt.Errorf("%s is not empty: name a new directory", o.Worktree)
		}
	}
	commit, err := p.build(r, base, prefix, o)
	if err != nil {
		return err
	}
	if _, err := r.git(nil, "branch", "--no-track", "--", o.Branch, commit); err != nil || o.Worktree == "" {
		return err
	}
	_, err = r.git(nil, "worktree", "add", "--quiet", "--", o.Worktree, o.Branch)
	return err
}

func (r repo) base(o Options) (string, error) {
	name, problem := "HEAD", "the repository has no commit yet"
	if o.Base != "" {
		name, problem = o.Base, fmt.Sprintf("the repository has no commit %s", o.Base)
	} else if workspace.IsCommit(o.Commit) {
		name, problem = o.Commit, fmt.Sprintf("the workspace started from commit %s, which the repository lacks: fetch it, or try --base HEAD", o.Commit)
	}
	base, err := r.git(nil, "rev-parse", "--verify", "--quiet", "--end-of-options", name+"^{commit}")
	if err != nil {
		return "", errors.New(problem)
	}
	return base, nil
}

// build returns a commit with the patch, on top of base.
func (p Patch) build(r repo, base, prefix string, o Options) (string, error) {
	scratch, err := os.MkdirTemp("", "paddock-apply-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	if r.owner != nil {
		if err := os.Chown(scratch, int(r.owner.Uid), int(r.owner.Gid)); err != nil {
			return "", err
		}
	}
	r.env = append(slices.Clip(r.env), "GIT_INDEX_FILE="+filepath.Join(scratch, "index"))
	if _, err := r.git(nil, "read-tree", base); err != nil {
		return "", err
	}
	before, err := r.entries()
	if err != nil {
		return "", err
	}

	uncommitted, flagged := map[string]entry{}, map[string]entry{}
	for i, h := range p.Changes {
		name := prefix + h.Path
		for dir := name; dir != "."; dir = path.Dir(dir) {
			if before[dir].mode == "160000" {
				return "", fmt.Errorf("the patch changes %q, which is in a submodule: it was not applied", name)
			}
		}
		if i > 0 && p.Changes[i-1].Path == h.Path { // the second half of a change of type
			h.Old, h.OldID = p.Changes[i-1].Old, p.Changes[i-1].OldID
		}
		if e, found := r.uncommitted(name, h, before[name]); found {
			uncommitted[name], before[name] = e, e
		}
		// Git would keep the file executable, and the patch has not flagged it as such.
		if before[name].mode == "100755" && h.Old == patch.Regular && h.New == patch.Regular {
			return "", fmt.Errorf("the patch does not fit, and nothing was changed: %q is executable, and the patch says that it is not", name)
		}
		if o.SkipFlagged && h.Flag() != "" {
			flagged[name] = before[name]
		}
	}
	if len(uncommitted) > 0 {
		if err := r.update(uncommitted); err != nil {
			return "", err
		}
		base, err = r.commit(base, "Uncommitted changes that the sandbox started from\n")
		if err != nil {
			return "", err
		}
	}

	args := []string{"apply", "--cached", "--whitespace=nowarn", "--no-ignore-whitespace"}
	if prefix != "" {
		args = append(args, "--directory="+prefix)
	}
	if _, err := r.git(bytes.NewReader(p.text), args...); err != nil {
		return "", fmt.Errorf("the patch does not fit, and nothing was changed: %w", err)
	}
	if err := r.update(flagged); err != nil {
		return "", err
	}
	return r.commit(base, o.Message)
}

// uncommitted returns the work tree's version of a file, if the sandbox started from that
// and not from the committed one. The patch must name the content by its hash. Otherwise it
// could get any file committed, such as one that was withheld from the sandbox.
func (r repo) uncommitted(name string, h patch.Header, committed entry) (e entry, found bool) {
	e.mode = fmt.Sprintf("%o", h.Old)
	if committed == (entry{e.mode, h.OldID}) || h.OldID == "" {
		return e, false
	}
	root, err := os.OpenRoot(r.dir)
	if err != nil {
		return e, false
	}
	defer root.Close()
	err = workspace.Tree{Root: root}.Use(name, func(v patch.Version) error {
		if h.Old == patch.Absent || v.Mode == patch.Absent {
			e, found = entry{}, h.Old == v.Mode && committed != entry{}
			return nil
		}
		id, err := v.ID()
		found = err == nil && id == h.OldID && v.Mode == h.Old
		if found {
			e.id, err = r.git(v.Reader(), "hash-object", "-w", "--stdin")
		}
		return err
	})
	return e, found && err == nil
}
