// Package fuzztest has what the fuzzers of archives and of peers share.
package fuzztest

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Archive makes a tar file from lines of "TYPE NAME SIZE LINK", since a fuzzer cannot guess
// checksums. TYPE is a header's flag, such as 0 for a file, 2 for a link and 5 for a
// directory. It ends at a line that the format cannot express.
func Archive(script string) []byte {
	const maxContent = 4 << 10 // a file that claims more is cut short
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(script) {
		fields := append(strings.Split(strings.TrimSuffix(line, "\n"), " "), "", "", "")
		size, _ := strconv.ParseInt(fields[2], 10, 64)
		if w.WriteHeader(&tar.Header{Typeflag: line[0], Name: fields[1], Size: size, Linkname: fields[3], Mode: 0o7777}) != nil {
			break
		}
		_, _ = w.Write(make([]byte, min(max(size, 0), maxContent))) // most types have no content
	}
	_ = w.Close()
	return archive.Bytes()
}

// Pen returns an empty directory, and fails the test if anything around it changes. It is
// called "in", and has a file "secret" beside it.
func Pen(t *testing.T) string {
	t.Helper()
	top := t.TempDir()
	pen := filepath.Join(top, "up", "up", "in")
	secret := filepath.Join(pen, "..", "secret")
	if err := errors.Join(os.MkdirAll(pen, 0o755), os.WriteFile(secret, []byte("secret"), 0o600)); err != nil {
		t.Fatal(err)
	}
	around := func() map[string]fs.FileInfo {
		files := Files(t, top)
		maps.DeleteFunc(files, func(name string, _ fs.FileInfo) bool { return strings.HasPrefix(name+"/", "up/up/in/") })
		return files
	}
	before := around()
	t.Cleanup(func() {
		same := func(a, b fs.FileInfo) bool {
			return os.SameFile(a, b) && a.Mode() == b.Mode() && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
		}
		if after := around(); !maps.EqualFunc(before, after, same) {
			t.Errorf("something changed outside the directory: %v", after)
		}
	})
	return pen
}

// Files describes all that is below a directory, by relative name. It follows no link.
func Files(t *testing.T, dir string) map[string]fs.FileInfo {
	t.Helper()
	root, err := os.OpenRoot(dir) // which has no limit on the length of a path
	if err != nil {
		t.Fatal(err)
	}
	defer root.Close()
	files := map[string]fs.FileInfo{}
	for pending := []string{"."}; len(pending) > 0; pending = pending[1:] {
		f, err := root.Open(pending[0])
		if err != nil {
			t.Fatal(err)
		}
		names, err := f.Readdirnames(0)
		for _, name := range names {
			name = filepath.Join(pending[0], name)
			files[name], err = root.Lstat(name)
			if err != nil {
				break
			} else if files[name].IsDir() {
				pending = append(pending, name)
			}
		}
		if err := errors.Join(err, f.Close()); err != nil {
			t.Fatal(err)
		}
	}
	return files
}

// Bytes adds up the sizes of the regular files.
func Bytes(files map[string]fs.FileInfo) (total int64) {
	for _, info := range files {
		if info.Mode().IsRegular() {
			total += info.Size()
		}
	}
	return total
}

// Peer returns a connection to one who answers each of the operations with the same frames,
// and then hangs up. Each line of the script is a frame: its kind as a digit, and its payload.
func Peer(t *testing.T, script string, ops ...string) *wire.Client {
	mux := wire.Mux{}
	for _, op := range ops {
		mux[op] = func(_ context.Context, s *wire.Stream) error {
			_, _, err := s.ReadFrame() // the request
			for line := range strings.Lines(script) {
				if err == nil {
					err = s.WriteFrame(wire.Kind(line[0]-'0'), []byte(strings.TrimSuffix(line[1:], "\n")))
				}
			}
			return err
		}
	}
	ours, theirs := net.Pipe()
	go mux.Serve(t.Context(), theirs)
	client := wire.NewClient(ours)
	t.Cleanup(func() { _ = client.Close() })
	return client
}
