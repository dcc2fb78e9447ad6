package trial

import (
	"archive/tar"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTrialStaysWithinItsWorker(t *testing.T) {
	worker := policy.Request{CPUs: 1, Memory: plan.GiB}
	for limits, want := range map[Limits]string{
		{}: "", {CPUs: 1, Memory: "1GiB"}: "", {CPUs: 1.01}: "raise --cpus", {Memory: "1025MiB"}: "raise --memory",
	} {
		req, err := Trial{Task: Task{Limits: limits}}.RequestOn(worker)
		if want == "" && (err != nil || req.CPUs != 1 || req.Memory != plan.GiB) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%+v gave %v CPUs, %s and %v", limits, req.CPUs, req.Memory, err)
		}
	}
	// To the policy a zero would be its default, which may be more than the worker has.
	if req, err := (Trial{Task: Task{Limits: Limits{Memory: "0B"}}}).RequestOn(worker); err == nil && req.Memory == 0 {
		t.Error("a trial left its memory to the policy")
	}
}

// deliver has an inbox receive what send writes.
func deliver(t *testing.T, in Inbox, send func(*wire.Stream) error) error {
	ours, theirs := net.Pipe()
	mux := wire.Mux{}
	Renew.HandleStream(mux, func(_ context.Context, _ wire.None, s *wire.Stream) error {
		return errors.Join(s.Send(wire.None{}), send(s))
	})
	go mux.Serve(t.Context(), theirs)
	client := wire.NewClient(ours)
	defer client.Close()
	_, s, err := Renew.Open(t.Context(), client, wire.None{})
	must(t, err)
	return in.Receive(s)
}

func TestFilesArrive(t *testing.T) {
	from, in := t.TempDir(), Inbox{Dir: t.TempDir(), Limit: plan.MiB, Links: true}
	must(t, errors.Join(
		os.Mkdir(filepath.Join(from, "bin"), 0o755),
		os.WriteFile(filepath.Join(from, "bin/run"), []byte("text"), 0o700),
		os.Chtimes(filepath.Join(from, "bin/run"), time.Time{}, time.Unix(1e9, 0)),
		os.Symlink("bin/run", filepath.Join(from, "link")),
	))
	must(t, deliver(t, in, Files{"a/tree": {Path: from}, "one": {Path: filepath.Join(from, "link")}}.Send))
	for _, name := range []string{"a/tree/bin/run", "a/tree/link", "one"} {
		if info, err := os.Stat(filepath.Join(in.Dir, name)); err != nil || info.Mode() != 0o700 || info.Size() != 4 || info.ModTime().Unix() != 1e9 {
			t.Errorf("%s is %v, %v", name, info, err)
		}
	}
}

func TestInboxRefuses(t *testing.T) {
	outside := t.TempDir()
	link := tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: outside}
	for name, c := range map[string]struct {
		links   bool
		headers []tar.Header
	}{
		"a way up":         {true, []tar.Header{{Name: "../" + filepath.Base(outside) + "/x"}}},
		"through a link":   {true, []tar.Header{link, {Name: "link/x"}}},
		"a link":           {false, []tar.Header{link}},
		"a FIFO":           {true, []tar.Header{{Name: "x", Typeflag: tar.TypeFifo}}},
		"too much":         {true, []tar.Header{{Name: "x", Size: 3 * entryCost}}},
		"too many parents": {true, []tar.Header{{Name: "a/b/c/d"}}},
		"too many nothing": {true, []tar.Header{{Name: "a"}, {Name: "b"}, {Name: "c"}, {Name: "d"}}},
	} {
		err := deliver(t, Inbox{Dir: t.TempDir(), Limit: 3 * entryCost, Links: c.links}, func(s *wire.Stream) error {
			frames := s.Writer(wire.Stdin)
			archive := tar.NewWriter(frames)
			for _, header := range c.headers {
				_ = archive.WriteHeader(&header)
				_, _ = archive.Write(make([]byte, header.Size))
			}
			return errors.Join(archive.Close(), frames.Close())
		})
		if escaped, _ := os.ReadDir(outside); err == nil || len(escaped) > 0 {
			t.Errorf("%s gave %v, and %v outside", name, err, escaped)
		}
	}
}
