package build

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// A Tree is where a copy's files come from: a [Dir], a [Stage], an [Upload] or a [File].
type Tree interface {
	fmt.Stringer
	// each visits each file that matches a clean pattern, and then all that is below it.
	each(ctx context.Context, pattern string, visit visitor) error
}

// A visitor is given an entry, which it may change, and the match that it is at or below.
// Both are named by clean paths from the root of their tree.
type visitor func(match string, h *tar.Header, content io.Reader) error

// A File is a tree of one file that is made from text, and matches any pattern.
type File struct {
	Name, Content string
	Mode          int64
}

func (f File) String() string { return f.Name }

func (f File) each(_ context.Context, _ string, visit visitor) error {
	h := &tar.Header{Typeflag: tar.TypeReg, Name: clean(f.Name), Mode: f.Mode, Size: int64(len(f.Content)), ModTime: time.Now()}
	return visit(h.Name, h, strings.NewReader(f.Content))
}

// An Upload is a tar archive, plain or compressed with gzip. A pattern in it is a plain path.
type Upload struct{ *io.SectionReader }

func (Upload) String() string { return "the uploaded files" }

func (u Upload) each(ctx context.Context, pattern string, visit visitor) error {
	var plain io.Reader = io.NewSectionReader(u, 0, u.Size())
	if unzipped, err := gzip.NewReader(io.NewSectionReader(u, 0, u.Size())); err == nil {
		plain = unzipped
	}
	return tarfile.Each(io.LimitReader(plain, int64(maxCopySize)), maxCopyEntries, func(h *tar.Header, content io.Reader) error {
		h.Name, h.Uid, h.Gid, h.PAXRecords = clean(h.Name), 0, 0, nil
		if ctx.Err() != nil || !isWithin(pattern, h.Name) {
			return context.Cause(ctx)
		}
		return visit(pattern, h, content)
	})
}

// A Stage is the files of an image or a step. It serves one copy, whose first source it must be.
type Stage struct {
	Image control.Image `json:"-"`
	// Title names it in errors.
	Title string `json:"-"`

	exports map[string]*os.File // by pattern
}

func (s *Stage) String() string { return s.Title }

// fetch has a sandbox export the stage's sources. They wait in files with no names, so that a
// build needs room for only one sandbox.
func (s *Stage) fetch(ctx context.Context, b *Builder, sources []Source) error {
	if err := b.start(ctx, b.request(s.Image.Name)); err != nil {
		return err
	}
	guest, err := b.box.Guest(ctx)
	if err != nil {
		return err
	}
	s.exports = map[string]*os.File{}
	left := int64(maxCopySize)
	for _, source := range sources {
		pattern := clean(source.Pattern)
		if source.Tree != s || s.exports[pattern] != nil {
			continue
		}
		spool, err := TempFile()
		if err != nil {
			return err
		}
		s.exports[pattern] = spool
		archive, err := guest.Export(ctx, pattern)
		if err != nil {
			return err
		}
		size, err := io.Copy(spool, io.LimitReader(archive, left))
		archive.Close()
		left -= size
		if err != nil {
			return fmt.Errorf("read %.200q from %s: %w", source.Pattern, s, err)
		} else if left == 0 {
			return fmt.Errorf("the files exceed the limit of %s", maxCopySize)
		}
	}
	return nil
}

// fetchStages fetches the files of the inputs that come from images, until discardStages.
func (b *Builder) fetchStages(ctx context.Context, inputs []input) error {
	for _, in := range inputs {
		if in.stage == nil {
			continue
		}
		if err := in.stage.fetch(ctx, b, in.Sources); err != nil {
			return err
		}
	}
	return nil
}

func discardStages(inputs []input) {
	for _, in := range inputs {
		if in.stage == nil {
			continue
		}
		for _, spool := range in.stage.exports {
			spool.Close()
		}
	}
}

func (s *Stage) each(_ context.Context, pattern string, visit visitor) error {
	match := ""
	return tarfile.Each(io.NewSectionReader(s.exports[pattern], 0, int64(maxCopySize)), maxCopyEntries, func(h *tar.Header, content io.Reader) error {
		h.Name = clean(h.Name)
		if match == "" || !isWithin(match, h.Name) {
			match = h.Name
		}
		return visit(match, h, content)
	})
}

// TempFile returns a file with no name, which goes when it is closed or its process ends.
func TempFile() (*os.File, error) {
	f, err := os.CreateTemp("", "paddock-build-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}
