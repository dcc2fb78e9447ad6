package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/moby/patternmatcher"
	mode "github.com/tonistiigi/dchapes-mode"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The limits of one copy, which are those of a layer.
const (
	maxCopySize    = 32 * plan.GiB
	maxCopyEntries = 1 << 20
)

// A Copy is a step that adds files, by the rules of a Dockerfile's COPY.
type Copy struct {
	Sources []Source `json:"-"`
	// These are as in [interact.Destination]. With no sources, a Dest that ends in a slash is only made.
	Dest, HomeOf, Owner string
	// Mode, in octal or as chmod takes it, is given to all but links.
	Mode string
	// Exclude has patterns as in a .dockerignore file, for the names below each source.
	Exclude []string
	// Parents keeps the path that leads to each source, from its "/./" if it has one.
	Parents bool
	// Unpack extracts the sources that are tar archives.
	Unpack bool
}

// A Source is the files of a tree that match a pattern. One with no wildcard must match.
type Source struct {
	Tree    Tree
	Pattern string
}

// Copy returns files with others added.
func (b *Builder) Copy(ctx context.Context, on control.Image, c Copy) (control.Image, error) {
	in, err := newInput(ctx, c)
	if err != nil {
		return control.Image{}, err
	}
	return b.apply(ctx, on, step{facts: in.facts, request: b.request(on.Name), inputs: []input{in}, run: func(guest interact.Client) error {
		return in.send(ctx, guest, in.digest)
	}})
}

// An input is a copy, with what identifies its files to the cache.
type input struct {
	Copy
	facts []any
	// Files of an image are known by its ID, and read only if the step has to run. Others have a digest.
	stage  *Stage
	digest []byte
}

func newInput(ctx context.Context, c Copy) (input, error) {
	in := input{Copy: c}
	if len(c.Sources) > 0 {
		in.stage, _ = c.Sources[0].Tree.(*Stage)
	}
	if in.stage != nil {
		in.facts = []any{c, in.stage.Image.ID}
		for _, source := range c.Sources {
			in.facts = append(in.facts, source.Pattern, source.Tree)
		}
		return in, nil
	}
	sum := sha256.New()
	if err := c.write(ctx, io.Discard, sum); err != nil {
		return input{}, err
	}
	in.digest = sum.Sum(nil)
	in.facts = []any{c, in.digest}
	return in, nil
}

// send has a guest do the copy. The files must have the digest, unless that is nil.
func (c Copy) send(ctx context.Context, guest interact.Client, digest []byte) error {
	r, w := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		sum, buffered := sha256.New(), bufio.NewWriterSize(w, 256<<10)
		err := c.write(ctx, buffered, sum)
		if err == nil && digest != nil && !bytes.Equal(sum.Sum(nil), digest) {
			err = errors.New("its files changed during the build")
		}
		if err == nil {
			err = buffered.Flush()
		}
		w.CloseWithError(err)
	}()
	err := guest.Import(ctx, interact.Destination{Path: c.Dest, HomeOf: c.HomeOf, Owner: c.Owner}, r)
	r.Close()
	<-written
	return err
}

// write writes the archive that a guest imports. Sum gets all of it but the times.
func (c Copy) write(ctx context.Context, w io.Writer, sum hash.Hash) error {
	chmod, err := parseMode(c.Mode)
	if err != nil {
		return err
	}
	exclude, err := patternmatcher.New(c.Exclude)
	if err != nil {
		return fmt.Errorf("--exclude: %w", err)
	}
	out := &archiveWriter{archive: tar.NewWriter(w), sum: sum}
	for _, source := range c.Sources {
		p := placer{Copy: c, out: out, chmod: chmod, sieve: sieve{ignore: exclude}}
		if pivot, _, found := strings.Cut(source.Pattern, "/./"); found && clean(pivot) != "." {
			p.pivot = strings.Count(clean(pivot), "/") + 1
		}
		if err := source.Tree.each(ctx, clean(source.Pattern), p.add); err != nil {
			return err
		}
		if !p.matched && !hasWildcard(source.Pattern) {
			return fmt.Errorf("%.200q is not in %s", source.Pattern, source.Tree)
		}
	}
	return out.archive.Close()
}

// clean returns a path relative to a tree's root, which it cannot climb out of.
func clean(name string) string { return path.Join(".", path.Join("/", name)) }

func hasWildcard(pattern string) bool { return strings.ContainsAny(pattern, "*?[") }

// below returns a name relative to a directory that it is at or below. Both are clean.
func below(dir, name string) string {
	if dir == "." {
		return name
	}
	return clean(strings.TrimPrefix(name, dir))
}

func isWithin(dir, name string) bool { return dir == "." || strings.HasPrefix(name+"/", dir+"/") }

// parseMode returns what changes the mode of an entry as text says.
func parseMode(text string) (func(*tar.Header), error) {
	if text == "" {
		return func(*tar.Header) {}, nil
	}
	if bits, err := strconv.ParseUint(text, 8, 12); err == nil {
		return func(h *tar.Header) { h.Mode = int64(bits) }, nil
	}
	set, err := mode.ParseWithUmask(text, 0)
	if err != nil || strings.Trim(text, "0123456789") == "" {
		return nil, fmt.Errorf("%.100q is not a mode: write one in octal, up to 7777, or such as u+x", text)
	}
	return func(h *tar.Header) {
		changed := set.Apply(h.FileInfo().Mode())
		h.Mode = int64(changed.Perm())
		for flag, bit := range map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000} {
			if changed&flag != 0 {
				h.Mode |= bit
			}
		}
	}, nil
}

// A placer names the entries of one source as its destination is to have them.
type placer struct {
	Copy
	out     *archiveWriter
	chmod   func(*tar.Header)
	sieve   sieve
	pivot   int // how many directories Parents leaves out
	matched bool
}

func (p *placer) add(match string, h *tar.Header, content io.Reader) error {
	p.matched = true
	isLone := h.Name == match && h.Typeflag != tar.TypeDir
	if isLone && p.Unpack && h.Typeflag == tar.TypeReg {
		var isArchive bool
		content, isArchive = sniffArchive(content)
		if isArchive {
			if err := readArchive(content, p.out.add); err != nil {
				return fmt.Errorf("unpack %s: %w", match, err)
			}
			return nil
		}
	}
	h.Name = p.place(match, h.Name, isLone)
	if h.Typeflag == tar.TypeLink {
		h.Linkname = p.place(match, h.Linkname, false)
	}
	if isLone && !p.Parents {
		h.PAXRecords = Merged(h.PAXRecords, map[string]string{interact.LoneFile: "1"})
	}
	if h.Typeflag != tar.TypeSymlink {
		p.chmod(h)
	}
	return p.sieve.pass(h, func(passed *tar.Header) error { return p.out.add(passed, content) })
}

func (p *placer) place(match, name string, isLone bool) string {
	switch {
	case p.Parents:
		parts := strings.Split(name, "/")
		return clean(path.Join(parts[min(p.pivot, len(parts)):]...))
	case isLone:
		return path.Base(name)
	}
	return below(match, name)
}

// An archiveWriter holds an archive to the limits of a copy.
type archiveWriter struct {
	archive *tar.Writer
	sum     hash.Hash
	size    plan.Size
	entries int
}

func (w *archiveWriter) add(h *tar.Header, content io.Reader) error {
	entry := &tar.Header{
		Format: tar.FormatPAX, Typeflag: h.Typeflag, Name: clean(h.Name), Linkname: h.Linkname,
		Mode: h.Mode & 0o7777, Uid: h.Uid, Gid: h.Gid, PAXRecords: map[string]string{},
	}
	switch h.Typeflag {
	case tar.TypeXGlobalHeader:
		return nil
	case tar.TypeReg, tar.TypeGNUSparse:
		entry.Typeflag, entry.Size = tar.TypeReg, h.Size
	}
	for name, value := range h.PAXRecords {
		if name == interact.LoneFile || strings.HasPrefix(name, "SCHILY.xattr.") {
			entry.PAXRecords[name] = value
		}
	}
	w.entries++
	if plan.Size(entry.Size) > maxCopySize-w.size || w.entries > maxCopyEntries {
		return fmt.Errorf("the files exceed the limit of %s or %d entries", maxCopySize, maxCopyEntries)
	}
	w.size += plan.Size(entry.Size)
	fmt.Fprintf(w.sum, "%c %q %q %o %d %d %d %q\n", entry.Typeflag, entry.Name, entry.Linkname, entry.Mode, entry.Uid, entry.Gid, entry.Size, entry.PAXRecords)
	entry.ModTime = h.ModTime.Truncate(time.Microsecond)
	if err := w.archive.WriteHeader(entry); err != nil || entry.Size == 0 {
		return err
	}
	if _, err := io.CopyN(io.MultiWriter(w.archive, w.sum), content, entry.Size); err != nil {
		return fmt.Errorf("copy %.200q: %w", h.Name, err)
	}
	return nil
}

// A sieve drops the entries that some patterns ignore, given parents before their children.
// It keeps an ignored directory in which an exception keeps something.
type sieve struct {
	ignore *patternmatcher.PatternMatcher
	held   []*tar.Header // the ignored directories above the latest entry
}

func (s *sieve) ignores(name string) (bool, error) {
	if name == "." {
		return false, nil
	}
	return s.ignore.MatchesOrParentMatches(name)
}

// pass gives emit the entry unless it is ignored, after any directories that were held back for it.
func (s *sieve) pass(h *tar.Header, emit func(*tar.Header) error) error {
	for len(s.held) > 0 && !isWithin(s.held[len(s.held)-1].Name, h.Name) {
		s.held = s.held[:len(s.held)-1]
	}
	ignored, err := s.ignores(h.Name)
	if ignored && h.Typeflag == tar.TypeDir {
		s.held = append(s.held, h)
	}
	if ignored || err != nil {
		return err
	}
	passed := append(s.held, h) //nolint:gocritic // held is emptied
	s.held = nil
	for _, h := range passed {
		if err := emit(h); err != nil {
			return err
		}
	}
	return nil
}
