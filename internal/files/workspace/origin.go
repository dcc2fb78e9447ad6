package workspace

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// An Origin is what must be remembered of a workspace's start, besides its files, since the
// workload may change or remove .git. It is stored with the baseline.
type Origin struct {
	// Commit is the user's commit, if the workspace is the whole of one.
	Commit string
	// Exclude has the ignore patterns that are in none of the files.
	Exclude []byte
	// Ignored counts the ignored files by directory.
	Ignored map[string]int
	// Repositories has the top and the submodules, by directory with a final slash.
	Repositories map[string]RepositoryOrigin
	// Nested has the commits that were the tips of any other repositories.
	Nested []string `json:",omitempty"`
}

// A RepositoryOrigin is how one repository started.
type RepositoryOrigin struct {
	Head string
	Refs map[string]string
	// Converted has the unchanged files that are not the same as their blobs, because of a
	// filter or of line ends. The sandbox's git may lack the filter, and commit them as they are.
	Converted map[string]Conversion
	// Staged has the IDs in the index that are not those in Head, by path.
	Staged map[string]string `json:",omitempty"`
}

// A Conversion has the IDs of a file's content, and of the blob that stands for it.
type Conversion struct{ Content, Blob string }

// Begin returns the tree's origin, and writes a history that has each repository's commit with
// what is uncommitted. Together they are the baseline.
func (t Tree) Begin(w io.Writer) (Origin, error) {
	all := t.openCheckouts(t.Root, ".", nil, nil)
	defer all.close()
	files, err := t.listWith(all, nil)
	if err != nil {
		return Origin{}, err
	}
	return t.begin(w, all, files, func(string) (patch.Mode, string) { return patch.Absent, "" })
}

// begin does not read the files whose modes and IDs, as known gives them, are those that are committed.
func (t Tree) begin(w io.Writer, all checkouts, files listing, known func(name string) (patch.Mode, string)) (Origin, error) {
	origin := Origin{Exclude: all[0].exclude, Ignored: t.countIgnored(files.ignored), Repositories: map[string]RepositoryOrigin{}}
	names := map[*checkout][]string{}
	for _, name := range files.names {
		c, below := all.find(name)
		names[c] = append(names[c], below)
	}
	start := startWriter{tree: t, w: w, known: known, room: maxUncommitted}
	for _, c := range all {
		if err := start.add(c, names[c], &origin); err != nil {
			return origin, fmt.Errorf("read %s.git: %w", c.dir, err)
		}
	}
	t.eachNested(".", files.repositories, origin, func(_ string, repo *gitrepo.Repo) { origin.Nested = append(origin.Nested, tips(repo)...) })
	return origin, nil
}

// The limits on the uncommitted files whose content is kept. Any other is named by its hash.
const (
	maxUncommittedFile = 4 << 20
	maxUncommitted     = 32 << 20
)

type startWriter struct {
	tree  Tree
	w     io.Writer
	known func(name string) (patch.Mode, string)
	room  int64
}

func (s *startWriter) add(c *checkout, names []string, origin *Origin) error {
	if c.repo == nil {
		return nil
	}
	head, _, headErr := c.repo.Head()
	committed, err := c.repo.Files(head)
	if headErr != nil || err != nil {
		return nil // an image may have a .git that is of no use, which leaves a plain directory
	}
	notes := history.Note{Kind: history.Repository, Name: strings.TrimSuffix(c.dir, "/"), ID: head}.String()
	original := gitrepo.Original{Commit: head}
	if commit, err := c.repo.Commit(head); err == nil {
		if o, ok := commit.Original(); ok {
			original = o
			notes += history.Note{Kind: history.Original, Name: strings.TrimSuffix(o.Prefix, "/"), ID: o.Commit}.String()
		}
	}
	if c.dir == "" && original.Prefix == "" {
		origin.Commit = original.Commit
	}
	if _, err := io.WriteString(s.w, notes); err != nil {
		return err
	}
	isCommitted := func(name string) bool {
		mode, id := s.known(c.dir + name)
		return id != "" && committed[name] == gitrepo.Entry{Mode: mode, ID: id}
	}
	converted, err := s.tree.status(c, committed, names, isCommitted, func(name string, v patch.Version) error { return s.write(c.repo, name, committed[name], v) })
	if err != nil {
		return err
	}
	staged := map[string]string{}
	for _, e := range c.index.Entries {
		if e.Entry != committed[e.Path] {
			staged[e.Path] = e.ID
		}
	}
	origin.Repositories[c.dir] = RepositoryOrigin{Head: head, Refs: c.repo.Refs(), Converted: converted, Staged: staged}
	for name, e := range committed {
		if e.Mode == patch.Submodule && len(origin.Repositories) < maxCheckouts { // the workload may check it out
			origin.Repositories[c.dir+name+"/"] = RepositoryOrigin{Head: e.ID}
		}
	}
	if len(c.repo.Shared(discardMark)) > 0 {
		return s.tree.RemoveAll(c.dir + ".git")
	}
	return s.tree.markClean(c, converted)
}

func (s *startWriter) write(repo *gitrepo.Repo, name string, committed gitrepo.Entry, v patch.Version) (err error) {
	cost := v.Size + int64(len(name))
	if v.Mode != patch.Absent && v.Size <= maxUncommittedFile && cost <= s.room && !isEncrypted(repo, committed) {
		s.room -= cost
		return patch.Write(s.w, name, patch.Version{}, v)
	}
	note := history.Note{Kind: history.File, Name: name, Mode: v.Mode}
	if v.Mode != patch.Absent {
		note.ID, err = v.ID()
		if err != nil {
			return err
		}
	}
	_, err = io.WriteString(s.w, note.String())
	return err
}

// isEncrypted reports whether git-crypt made a blob. A record has such a file only if the task changes it.
func isEncrypted(repo *gitrepo.Repo, e gitrepo.Entry) (encrypted bool) {
	_ = repo.Use(e, func(v patch.Version) error { // a blob that cannot be read is not known to be
		encrypted = v.StartsWith(gitrepo.EncryptedMark)
		return nil
	})
	return encrypted
}

// status visits the files of a checkout that differ from what is committed, as `git status`
// would find them. Names has all that are there, and isSame says which need not be read. It returns
// those that git converts.
func (t Tree) status(
	c *checkout, committed map[string]gitrepo.Entry, names []string, isSame func(name string) bool, visit func(name string, v patch.Version) error,
) (map[string]Conversion, error) {
	staged := make(map[string]gitrepo.IndexEntry, len(c.index.Entries))
	for _, e := range c.index.Entries {
		staged[e.Path] = e
	}
	missing := maps.Clone(committed)
	for _, name := range names {
		delete(missing, name)
	}
	for _, name := range slices.Sorted(maps.Keys(missing)) {
		if committed[name].Mode != patch.Submodule && !staged[name].IsSparse() && patch.CheckPath(name) == nil {
			if err := visit(name, patch.Version{}); err != nil {
				return nil, err
			}
		}
	}
	converted := map[string]Conversion{}
	for _, name := range names {
		if isSame(name) {
			continue
		}
		err := t.Use(c.dir+name, func(v patch.Version) error {
			if v.Mode != committed[name].Mode {
				return visit(name, v)
			}
			id, err := c.repo.Hash(v)
			if err != nil || id == committed[name].ID {
				return err
			}
			if info, err := t.Lstat(c.dir + name); err == nil && staged[name].Entry == committed[name] && c.index.IsClean(staged[name], info) {
				converted[name] = Conversion{id, committed[name].ID}
				return nil
			}
			return visit(name, v)
		})
		if err != nil {
			return nil, err
		}
	}
	return converted, nil
}

// markClean puts in the index what the converted files are like here, so that a git without
// their filter takes them to be unchanged.
func (t Tree) markClean(c *checkout, converted map[string]Conversion) error {
	if len(converted) == 0 {
		return nil
	}
	for i, e := range c.index.Entries {
		c.index.Entries[i].Stat = gitrepo.Stat{} // git will read the others
		if _, ok := converted[e.Path]; ok {
			info, err := t.Lstat(c.dir + e.Path)
			if err != nil {
				return err
			}
			c.index.Entries[i].Stat = statOf(info)
		}
	}
	return c.repo.WriteIndex(c.index.Entries)
}
