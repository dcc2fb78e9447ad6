package layer

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// Write makes dst, an empty file, an ext4 filesystem that holds the tree at root.
// Contents is the scratch file of the tree's Builder, or nil for a tree of directories.
func Write(ctx context.Context, dst *os.File, root *Node, contents io.ReaderAt) error {
	return convert(ctx, dst, root.Children[lostFound], func(w io.Writer) error {
		e := emitter{tar: tar.NewWriter(w), contents: contents, first: map[*Node]string{}, buf: make([]byte, 256<<10)}
		if err := e.emit(".", root, false); err != nil {
			return err
		}
		return e.tar.Close()
	})
}

// Convert is like Write, for an archive that Paddock itself writes. That must have each name once,
// parents first, no /lost+found, and all within this package's limits. No name is a whiteout.
func Convert(ctx context.Context, dst *os.File, archive func(io.Writer) error) error {
	return convert(ctx, dst, nil, archive)
}

func convert(ctx context.Context, dst *os.File, ownLostFound *Node, archive func(io.Writer) error) error {
	r, w := io.Pipe()
	stop := context.AfterFunc(ctx, func() { w.CloseWithError(context.Cause(ctx)) })
	defer stop()
	done := make(chan struct{})
	go func() {
		defer close(done)
		buffered := bufio.NewWriterSize(w, 256<<10)
		err := archive(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		w.CloseWithError(err)
	}()
	// Twice MaxSize leaves room for the inodes and the partly filled blocks.
	err := tar2ext4.ConvertTarToExt4(bufio.NewReaderSize(r, 256<<10), sparseWriter{dst}, tar2ext4.MaximumDiskSize(2*MaxSize))
	r.Close()
	<-done
	if err == nil {
		err = endSparse(dst)
	}
	if err == nil {
		err = finish(dst, ownLostFound)
	}
	if err != nil {
		return fmt.Errorf("write ext4 filesystem: %w", err)
	}
	return nil
}

// An emitter writes a tree as a well-formed archive, which is all that tar2ext4 handles safely.
type emitter struct {
	tar      *tar.Writer
	contents io.ReaderAt
	first    map[*Node]string // the first name of each file, for hard links
	buf      []byte
}

// emit writes n and all below it. Covered says that nothing shows through from lower
// layers at name, so that whiteouts there have nothing to hide.
func (e *emitter) emit(name string, n *Node, covered bool) error {
	if first, ok := e.first[n]; ok {
		return e.tar.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
	}
	modified := time.Unix(n.Sec, n.Nsec)
	h := &tar.Header{
		Format: tar.FormatPAX, Typeflag: n.Type, Name: name, Linkname: n.link, Size: n.size,
		Mode: n.Mode, Uid: n.UID, Gid: n.GID, Devmajor: n.major, Devminor: n.minor,
		ModTime: modified, AccessTime: modified, ChangeTime: modified, PAXRecords: map[string]string{},
	}
	for key, value := range n.Xattrs {
		h.PAXRecords[paxXattr+key] = value
	}
	switch n.Type {
	case tar.TypeDir:
		return e.emitDir(h, n, covered)
	case whiteout:
		if covered {
			return nil
		}
		h.Typeflag = tar.TypeChar
	}
	e.first[n] = name
	if err := e.tar.WriteHeader(h); err != nil || n.size == 0 {
		return err
	}
	_, err := io.CopyBuffer(e.tar, io.NewSectionReader(e.contents, n.offset, n.size), e.buf)
	return err
}

func (e *emitter) emitDir(h *tar.Header, n *Node, covered bool) error {
	covered = covered || n.Opaque
	if n.Opaque {
		h.PAXRecords[paxXattr+"trusted.overlay.opaque"] = "y"
	}
	names := slices.Sorted(maps.Keys(n.Children))
	if !covered && slices.ContainsFunc(names, func(name string) bool { return n.Children[name].Type == whiteout }) {
		// Overlayfs lists the whiteouts of a directory that no other layer has as if they
		// were files, unless it has an origin. An empty one means "unknown".
		h.PAXRecords[paxXattr+"trusted.overlay.origin"] = ""
	}
	if err := e.tar.WriteHeader(h); err != nil {
		return err
	}
	for _, name := range names {
		child := n.Children[name]
		if h.Name == "." && name == lostFound && !child.isDir() {
			name = lostFoundStandIn
		}
		if err := e.emit(h.Name+"/"+name, child, covered); err != nil {
			return err
		}
	}
	return nil
}

// A sparseWriter fills a new file, and leaves a hole for each write of nothing but
// zeros. A sparse file in a layer thus takes little of the host's disk.
type sparseWriter struct{ io.ReadWriteSeeker }

func (w sparseWriter) Write(p []byte) (int, error) {
	if len(p) < blockSize || slices.ContainsFunc(p, func(b byte) bool { return b != 0 }) {
		return w.ReadWriteSeeker.Write(p)
	}
	if _, err := w.Seek(int64(len(p)), io.SeekCurrent); err != nil {
		return 0, err
	}
	return len(p), nil
}

// endSparse makes f end at its offset, in case its last part is a hole.
func endSparse(f *os.File) error {
	size, err := f.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	return f.Truncate(size)
}
