package workspace

import (
	"archive/tar"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// A sample is a copy, with a directory, a file, a link and a file of its repository.
type sample struct {
	dir, file, link, head tar.Header
	content, ref          string
}

func newSample() sample {
	modified := time.Unix(1_600_000_000, 5)
	return sample{
		dir:     tar.Header{Typeflag: tar.TypeDir, Name: ".", Mode: 0o755, ModTime: modified},
		file:    tar.Header{Typeflag: tar.TypeReg, Name: "file-name", Mode: 0o644, Size: 6, ModTime: modified},
		link:    tar.Header{Typeflag: tar.TypeSymlink, Name: "link", Linkname: "target", Mode: 0o777, ModTime: modified},
		head:    tar.Header{Typeflag: tar.TypeReg, Name: ".git/HEAD", Mode: 0o644, Size: 4, ModTime: modified},
		content: "secret", ref: "main",
	}
}

func (s sample) digest(screen io.Writer, room int64) (Digest, error) {
	d, content := NewDigester(screen, room), strings.NewReader(s.content+s.ref)
	for _, header := range []*tar.Header{&s.dir, &s.file, &s.link, &s.head} {
		if err := tarfile.WriteEntry(d, header, content); err != nil {
			return Digest{}, err
		}
	}
	return d.Finish()
}

func TestDigestCoversAllThatASandboxSees(t *testing.T) {
	var screened strings.Builder
	first, err := newSample().digest(&screened, 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{"file-name", "secret", "target", "main"} {
		if !strings.Contains(screened.String(), text) {
			t.Errorf("%q was not screened", text)
		}
	}
	for name, c := range map[string]struct {
		edit            func(*sample)
		whole, baseline bool
	}{
		"content":            {func(s *sample) { s.content = "Secret" }, true, true},
		"name":               {func(s *sample) { s.file.Name = "file-Name" }, true, true},
		"time":               {func(s *sample) { s.file.ModTime = s.file.ModTime.Add(1) }, true, true},
		"execute bit":        {func(s *sample) { s.file.Mode = 0o755 }, true, true},
		"link":               {func(s *sample) { s.link.Linkname = "Target" }, true, true},
		"permissions":        {func(s *sample) { s.file.Mode = 0o600 }, true, false},
		"directory's time":   {func(s *sample) { s.dir.ModTime = s.dir.ModTime.Add(1) }, true, false},
		"branch":             {func(s *sample) { s.ref = "next" }, true, false},
		"time of an excerpt": {func(s *sample) { s.head.ModTime = s.head.ModTime.Add(time.Hour) }, false, false},
	} {
		s := newSample()
		c.edit(&s)
		got, err := s.digest(io.Discard, 1<<20)
		if err != nil || c.whole != (got.Whole != first.Whole) || c.baseline != (got.Baseline != first.Baseline) {
			t.Errorf("another %s turns %v into %v: %v", name, first, got, err)
		}
	}
}

func TestDigesterRefusesWhatALayerCannotHold(t *testing.T) {
	if _, err := newSample().digest(io.Discard, 3*4096); err == nil || !strings.Contains(err.Error(), "disk limit") {
		t.Errorf("with no room for the baseline: %v", err)
	}
	for _, seconds := range []int64{-1, 1 << 31} {
		s := newSample()
		s.file.ModTime = time.Unix(seconds, 0)
		if _, err := s.digest(io.Discard, 1<<20); err == nil || !strings.Contains(err.Error(), "file-name") {
			t.Errorf("with the time %d: %v", seconds, err)
		}
	}
}
