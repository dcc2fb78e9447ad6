package sandbox

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// archive describes each entry of the archive that would be sent for dir.
func archive(dir string, room int64) (entries []string, err error) {
	root, err := Copy{From: dir}.Open()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	var buffer bytes.Buffer
	if err := root.Archive(&buffer, room); err != nil {
		return nil, err
	}
	for r := tar.NewReader(&buffer); ; {
		header, err := r.Next()
		if err != nil {
			return entries, nil
		}
		body, _ := io.ReadAll(r)
		entries = append(entries, fmt.Sprintf("%c %s %s%s", header.Typeflag, header.Name, header.Linkname, body))
	}
}

func TestCopyNeverLeavesItsTree(t *testing.T) {
	task := t.TempDir()
	t.Chdir(task)
	if err := errors.Join(
		os.MkdirAll("local/sub", 0o755), os.Mkdir("secrets", 0o755),
		os.WriteFile("secrets/token", []byte("secret"), 0o644), os.WriteFile("local/sub/file", []byte("content"), 0o644),
		os.Symlink("../secrets", "local/dir-link"), os.Symlink("../secrets/token", "local/file-link"),
		os.Symlink("secrets", "swapped"), unix.Mkfifo("local/fifo", 0o644),
	); err != nil {
		t.Fatal(err)
	}

	got, err := archive("local", 7)
	want := []string{"5 . ", "2 dir-link ../secrets", "2 file-link ../secrets/token", "5 sub ", "0 sub/file content"}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
	if got, err := archive("swapped", 7); err == nil {
		t.Errorf("a link in place of the directory was followed to %q", got)
	}
	if _, err := archive("local", 6); err == nil || !strings.Contains(err.Error(), "disk limit") {
		t.Errorf("too many bytes gave %v", err)
	}
}

func TestCopyRefusesDeepTrees(t *testing.T) {
	dir := t.TempDir()
	if err := os.MkdirAll(filepath.Join(dir, strings.Repeat("d/", maxCopyDepth+1)), 0o755); err != nil {
		t.Fatal(err)
	}
	if _, err := archive(dir, 0); err == nil || !strings.Contains(err.Error(), "nested") {
		t.Errorf("got %v", err)
	}
}

func TestDigestSeesWhatIsCopiedFromBelowAMountPoint(t *testing.T) {
	testenv.NeedRoot(t)
	config := Config{Copies: []Copy{{From: t.TempDir(), To: "/data"}}}
	config.Plan.Limits.Disk = 1 << 20
	mounted := filepath.Join(config.Copies[0].From, "mounted")
	if err := os.Mkdir(mounted, 0o755); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mount("test", mounted, "tmpfs", 0, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(mounted, unix.MNT_DETACH) })
	digest := func(content string) string {
		var digested strings.Builder
		if err := os.WriteFile(filepath.Join(mounted, "file"), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
		if err := config.DigestFiles(&digested); err != nil {
			t.Fatal(err)
		}
		return digested.String()
	}
	first, again, changed := digest("1"), digest("1"), digest("2")
	if first != again || first == changed {
		t.Errorf("the digest survives a rewrite: %t; it survives an edit: %t", first == again, first == changed)
	}
}
