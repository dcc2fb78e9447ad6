package workspace

import (
	"crypto/sha1"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// The layout of a layer.
const (
	// LayerDir is the only name in its root, and has the others.
	LayerDir = ".paddock-layer"
	// LayerFiles is the copy itself.
	LayerFiles = "files"
	// LayerBaseline is what [Tree.Save] would write of that.
	LayerBaseline = "baseline.tar"
	// LayerIndex spares reading either. For each file of the baseline it has the name and a zero;
	// the mode, offset, size and time, of 8 bytes each; and the SHA-1 by which git knows the content.
	LayerIndex = "index"
)

// A Layer is a copy of a directory with its baseline, as the topmost read-only layer of an overlay.
type Layer struct {
	dir      Tree
	stored   *os.File
	baseline Baseline
	blobs    map[string]string
}

// OpenLayer reads the index in a layer's own LayerDir, which is not seen through the overlay.
// That must stay open for as long as the layer is.
func OpenLayer(dir Tree) (*Layer, error) {
	if dir.Root == nil {
		return nil, os.ErrNotExist
	}
	content, err := dir.ReadFile(LayerIndex)
	if err != nil {
		return nil, err
	}
	stored, err := dir.Open(LayerBaseline)
	if err != nil {
		return nil, err
	}
	const blobAt, usualEntry = 4 * 8, 90
	l := &Layer{dir: dir, stored: stored, baseline: make(Baseline, len(content)/usualEntry), blobs: make(map[string]string, len(content)/usualEntry)}
	for index := string(content); index != ""; {
		name, rest, _ := strings.Cut(index, "\x00")
		if len(rest) < blobAt+sha1.Size || !isInside(name) {
			return nil, errors.Join(errors.New("the index of the workspace's layer is damaged"), stored.Close())
		}
		number := func(i int) int64 { return int64(binary.BigEndian.Uint64([]byte(rest[8*i : 8*i+8]))) }
		v := patch.Version{Mode: patch.Mode(number(0)), Content: io.NewSectionReader(stored, number(1), number(2)), Size: number(2)}
		if number(3) != 0 {
			v.Modified = time.Unix(0, number(3))
		}
		l.baseline[name], l.blobs[name], index = v, rest[blobAt:blobAt+sha1.Size], rest[blobAt+sha1.Size:]
	}
	return l, nil
}

// Close closes the layer's baseline.
func (l *Layer) Close() { _ = l.stored.Close() } // it was only read

// BaselineSize returns the size of the baseline's stored form.
func (l *Layer) BaselineSize() (int64, error) { return l.stored.Seek(0, io.SeekEnd) }

// Shows reports whether a file of an overlay is a layer's own, which nothing has written or replaced.
//
// The inode's number tells it from the layer's other files, and the time of change from those of other
// layers and from a copy in the upper directory. Overlayfs has its own devices, and may use the number's high bits.
func (t Tree) Shows(name string, layer Tree, nameInLayer string) bool {
	if t.Root == nil || layer.Root == nil {
		return false
	}
	shown, shownErr := t.Lstat(name)
	stored, storedErr := layer.Lstat(nameInLayer)
	if shownErr != nil || storedErr != nil {
		return false
	}
	a, b := statOf(shown), statOf(stored)
	return a.Inode == b.Inode && a.Changed == b.Changed && a.Modified == b.Modified
}

// ErrOtherFiles says that the layer's baseline is not that of a tree, which has files of its own.
var ErrOtherFiles = errors.New("the workspace has other files than its layer")

// Begin is [Tree.Begin] for a tree that has just got the layer's files. It reads only those that are
// not as they were committed. With [ErrOtherFiles] it has done nothing.
func (l *Layer) Begin(w io.Writer, t Tree) (Origin, error) {
	all := t.openCheckouts(t.Root, ".", nil, nil)
	defer all.close()
	files, err := t.listWith(all, nil)
	if err != nil {
		return Origin{}, err
	}
	isOther := func(name string) bool { return l.baseline[name].Mode == patch.Absent }
	if len(files.Omitted) > 0 || len(files.names) != len(l.baseline) || slices.ContainsFunc(files.names, isOther) {
		return Origin{}, ErrOtherFiles
	}
	return t.begin(w, all, files, func(name string) (patch.Mode, string) {
		return l.baseline[name].Mode, hex.EncodeToString([]byte(l.blobs[name]))
	})
}

// Diff is [Tree.Diff] against the layer's baseline, and reads only the files that were written.
// Upper is the tree's place in the overlay's upper directory.
func (l *Layer) Diff(w io.Writer, t, upper Tree, origin Origin) (Report, error) {
	return t.diff(w, l.baseline, origin, l.Untouched(t, upper))
}

// Revert is [Tree.Revert] to the layer's baseline with some changes, in which an absent file is a
// deletion. The tree must have all of the layer's files.
func (l *Layer) Revert(t, upper Tree, changes Baseline) error {
	wanted := maps.Clone(l.baseline)
	for name, v := range changes {
		if v.Mode != patch.Absent {
			wanted[name] = v
			continue
		}
		delete(wanted, name)
		if err := t.delete(name); err != nil { // which revert would spare if git ignores it
			return err
		}
	}
	isUntouched := l.Untouched(t, upper)
	return t.revert(wanted, func(name string) bool {
		_, isChanged := changes[name]
		return !isChanged && isUntouched(name)
	})
}

// Untouched returns a function that reports whether a file which t has is still the baseline's own.
//
// Overlayfs copies a file to the upper directory before it lets anything change that, so any other
// comes from below. Its directory may have been renamed, though, and then it is not the baseline's
// file of that name. One such file shows that for all in the directory. Whiteouts and opaque
// directories need no care, since t does not have what they hide.
func (l *Layer) Untouched(t, upper Tree) func(name string) bool {
	type directory struct {
		written            map[string]bool
		isChecked, inPlace bool
	}
	dirs := map[string]*directory{}
	return func(name string) bool {
		if l.baseline[name].Mode == patch.Absent {
			return false
		}
		dir := dirs[path.Dir(name)]
		if dir == nil {
			entries, err := upper.readDir(path.Dir(name))
			dir = &directory{written: map[string]bool{}, isChecked: err != nil}
			for _, entry := range entries {
				dir.written[entry.Name()] = true
			}
			dirs[path.Dir(name)] = dir
		}
		if dir.written[path.Base(name)] {
			return false
		}
		if !dir.isChecked {
			dir.isChecked, dir.inPlace = true, t.Shows(name, l.dir, LayerFiles+"/"+name)
		}
		return dir.inPlace
	}
}
