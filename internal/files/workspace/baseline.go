package workspace

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// A Baseline is the files with which a workspace started. It is stored as a tar archive
// of regular entries whose modes are git's, and whose owners are the nanoseconds of their
// times: tar's own place for those would take a kilobyte a file.
type Baseline map[string]patch.Version

// Save writes the tree's files as a baseline.
func (t Tree) Save(w io.Writer) error {
	files, err := t.list(nil, nil)
	if err != nil {
		return err
	}
	if len(files.Omitted) > 0 {
		return fmt.Errorf("%s: %s", files.Omitted[0].What, files.Omitted[0].Reason)
	}
	archive := tar.NewWriter(w)
	for _, name := range files.names {
		if err := t.Use(name, func(v patch.Version) error { return writeBaselineEntry(archive, name, v) }); err != nil {
			return err
		}
	}
	return archive.Close()
}

func writeBaselineEntry(archive *tar.Writer, name string, v patch.Version) error {
	if v.Mode == patch.Absent {
		return nil
	}
	return tarfile.WriteEntry(archive, baselineHeader(name, v), v.Reader())
}

func baselineHeader(name string, v patch.Version) *tar.Header {
	return &tar.Header{
		Typeflag: tar.TypeReg, Name: name, Mode: int64(v.Mode), Size: v.Size,
		ModTime: v.Modified.Truncate(time.Second), Uid: v.Modified.Nanosecond(), Format: tar.FormatGNU,
	}
}

// modified returns the time of a baseline's entry. One that is not known is stored as 0.
func modified(header *tar.Header) time.Time {
	if header.ModTime.Unix() == 0 && header.Uid == 0 {
		return time.Time{}
	}
	return header.ModTime.Add(time.Duration(header.Uid))
}

func writeEntry(archive tarfile.Writer, name string, mode int64, v patch.Version) error {
	if v.Mode == patch.Absent {
		return nil
	}
	return tarfile.WriteEntry(archive, &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: v.Size}, v.Reader())
}

// Load indexes what Save wrote. The baseline reads from it for as long as it is used.
func Load(stored io.ReaderAt) (Baseline, error) {
	baseline, cursor := Baseline{}, io.NewSectionReader(stored, 0, 1<<62)
	err := tarfile.Each(cursor, tarfile.NoLimit, func(header *tar.Header, _ io.Reader) error {
		if !isInside(header.Name) {
			return fmt.Errorf("the baseline has %.200q, which is not a path in a workspace", header.Name)
		}
		offset, _ := cursor.Seek(0, io.SeekCurrent) // which cannot fail
		baseline[header.Name] = patch.Version{
			Mode: patch.Mode(header.Mode), Content: io.NewSectionReader(stored, offset, header.Size), Size: header.Size, Modified: modified(header),
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return baseline, nil
}

// Diff writes the patch that turns the baseline into the tree. If not all changes fit in a
// patch, the smallest do, and the report names the rest.
func (t Tree) Diff(w io.Writer, baseline Baseline, origin Origin) (Report, error) {
	return t.diff(w, baseline, origin, NoFile)
}

// NoFile is true of no name.
func NoFile(string) bool { return false }

// diff takes the files for which isSame is true to be the baseline's.
func (t Tree) diff(w io.Writer, baseline Baseline, origin Origin, isSame func(name string) bool) (Report, error) {
	all := t.openCheckouts(t.Root, ".", origin.Exclude, nil)
	baseline, known, hidden := t.followIndex(all, baseline, origin)
	files, err := t.listWith(all, known)
	all.close()
	if err != nil {
		return Report{}, err
	}
	for _, name := range hidden {
		files.Omit(name, "it was changed, and a sparse checkout leaves it out of the files")
	}
	var changes []*change
	var most int64
	err = t.compareFiles(baseline, files.names, isSame, func(name string, before, after patch.Version) error {
		changes = append(changes, &change{name: name, before: before, deleted: after.Mode == patch.Absent, size: after.Size})
		most += patch.SizeAtMost(name, before, after)
		return nil
	})
	if err != nil {
		return Report{}, err
	}
	if most > patch.MaxSize {
		var budget patch.Budget
		for _, c := range slices.SortedStableFunc(slices.Values(changes), func(a, b *change) int { return cmp.Compare(a.size, b.size) }) {
			if err := c.use(t, budget.Take); err != nil {
				c.omitted = true
				files.Omit(c.name, err.Error())
			}
		}
	}
	for _, c := range changes {
		if err := c.use(t, func(name string, before, after patch.Version) error { return patch.Write(w, name, before, after) }); err != nil {
			return Report{}, err
		}
	}
	files.addIgnored(t.countIgnored(files.ignored), origin.Ignored)
	return files.Report, nil
}

// followIndex allows for what the workload has told git. A file that a sparse checkout leaves out
// is not deleted, so it is not compared; hidden names any that has changed. A committed file that
// git has stopped tracking and now ignores is deleted, so it is not among the known.
func (t Tree) followIndex(all checkouts, baseline Baseline, origin Origin) (compared Baseline, known, hidden []string) {
	compared, untracked := maps.Clone(baseline), map[string]bool{}
	for _, c := range all {
		if c.repo == nil {
			continue
		}
		committed, err := c.repo.Files(origin.Repositories[c.dir].Head)
		if err != nil {
			continue // this is not the repository that it started with
		}
		for name := range committed {
			if all.ignores(c.dir+name, false) {
				untracked[c.dir+name] = true
			}
		}
		for _, e := range c.index.Entries {
			if !e.IsSparse() {
				continue
			}
			if _, err := t.Lstat(c.dir + e.Path); errors.Is(err, fs.ErrNotExist) {
				delete(compared, c.dir+e.Path)
				if e.Entry != committed[e.Path] {
					hidden = append(hidden, c.dir+e.Path)
				}
			}
		}
	}
	return compared, slices.DeleteFunc(slices.Collect(maps.Keys(compared)), func(name string) bool { return untracked[name] }), hidden
}

// A change is a difference from the baseline, whose file is not open.
type change struct {
	name             string
	before           patch.Version
	size             int64
	deleted, omitted bool
}

func (c *change) use(t Tree, f func(name string, before, after patch.Version) error) error {
	switch {
	case c.omitted:
		return nil
	case c.deleted:
		return f(c.name, c.before, patch.Version{})
	}
	return t.Use(c.name, func(after patch.Version) error {
		if c.before.Mode|after.Mode == patch.Absent {
			return nil // it has gone again
		}
		return f(c.name, c.before, after)
	})
}

func (b Baseline) names() []string { return slices.Sorted(maps.Keys(b)) }

// compare visits each difference, by content and never by time. Deletions come first,
// to make way for what replaces them.
func (t Tree) compare(baseline Baseline, isSame func(name string) bool, visit func(name string, before, after patch.Version) error) error {
	files, err := t.list(baseline.names(), nil)
	if err != nil {
		return err
	}
	return t.compareFiles(baseline, files.names, isSame, visit)
}

func (t Tree) compareFiles(baseline Baseline, names []string, isSame func(name string) bool, visit func(name string, before, after patch.Version) error) error {
	// Deletions go by the listing, since a deleted file may still open through a link that took a directory's place.
	deleted := maps.Clone(baseline)
	for _, name := range names {
		delete(deleted, name)
	}
	for _, name := range deleted.names() {
		if err := visit(name, baseline[name], patch.Version{}); err != nil {
			return err
		}
	}
	var c comparer
	for _, name := range names {
		if isSame(name) {
			continue
		}
		err := t.Use(name, func(after patch.Version) error {
			before := baseline[name]
			if before.Mode != patch.Absent && after.Mode != patch.Absent && (before.Mode == patch.Link) != (after.Mode == patch.Link) {
				// A change of type is a deletion and then an addition.
				if err := visit(name, before, patch.Version{}); err != nil {
					return err
				}
				return visit(name, patch.Version{}, after)
			}
			if c.same(before, after) {
				return nil
			}
			return visit(name, before, after)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

type comparer struct{ a, b [32 << 10]byte }

// same treats a file that cannot be read as different. Whoever reads it next gets the error.
func (c *comparer) same(a, b patch.Version) bool {
	if a.Mode != b.Mode || a.Size != b.Size {
		return false
	}
	for offset := int64(0); offset < a.Size; offset += int64(len(c.a)) {
		size := int(min(a.Size-offset, int64(len(c.a))))
		n, _ := a.Content.ReadAt(c.a[:size], offset)
		m, _ := b.Content.ReadAt(c.b[:size], offset)
		if n != size || m != size || !bytes.Equal(c.a[:size], c.b[:size]) {
			return false
		}
	}
	return true
}

// Clear removes the tree's repositories, and the files that git would not ignore.
func (t Tree) Clear() error {
	all := t.openCheckouts(t.Root, ".", nil, nil)
	all.close()
	if err := t.Revert(nil); err != nil {
		return err
	}
	return t.removeRepositories(all)
}

// RemoveRepositories removes the tree's .git, and those of its submodules.
func (t Tree) RemoveRepositories() error {
	all := t.openCheckouts(t.Root, ".", nil, nil)
	all.close()
	return t.removeRepositories(all)
}

func (t Tree) removeRepositories(all checkouts) error {
	for _, c := range all {
		if err := t.RemoveAll(c.dir + ".git"); err != nil {
			return err
		}
	}
	return nil
}
