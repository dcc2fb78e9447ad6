package image

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

type (
	file  = testimage.File
	files = []testimage.File
)

func dir(name string, mode int64) file { return file{Name: name, Type: tar.TypeDir, Mode: mode} }
func symlink(name, to string) file     { return file{Name: name, Type: tar.TypeSymlink, Link: to} }
func hardlink(name, to string) file    { return file{Name: name, Type: tar.TypeLink, Link: to} }

// must is for the steps of a test's set-up that return a value.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

func imageOf(layers ...files) v1.Image {
	img := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH}))
	for _, l := range layers {
		img = must(mutate.AppendLayers(img, must(testimage.Layer(l...))))
	}
	return img
}

// layoutOf returns a reference to img in a new OCI layout.
func layoutOf(t testing.TB, img v1.Image) string {
	dir := t.TempDir()
	check(t, testimage.WriteLayout(dir, img))
	return "oci:" + dir
}

func mustPull(t testing.TB, s *Store, ref string) Image {
	t.Helper()
	img, err := s.Pull(t.Context(), ref, nil)
	check(t, err)
	return img
}

// stored returns the files in a directory of the store that match a pattern.
func stored(s *Store, dir, pattern string) []string { return must(filepath.Glob(s.path(dir, pattern))) }

func wantNothingStored(t testing.TB, s *Store) {
	t.Helper()
	if left := stored(s, "*", "*"); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

// harmless matches all that e2fsck may say. Its one complaint is that there is no lost+found.
var harmless = regexp.MustCompile(`(?m)^(e2fsck \d.*|Pass \d.*|/lost\+found not found.  Create\? no|` +
	`\S+: \*+ WARNING: Filesystem still has errors \*+|\S+: \d+/\d+ files .*|)\n`)

// checkLayers checks what Image promises of its layers.
func checkLayers(t testing.TB, img Image) {
	t.Helper()
	if n := len(img.Layers); n < 1 || n > MaxLayers || len(slices.Compact(slices.Sorted(slices.Values(img.Layers)))) != n {
		t.Fatalf("want 1 to %d different layers, got %q", MaxLayers, img.Layers)
	}
	for _, path := range img.Layers {
		if info := must(os.Stat(path)); info.Mode() != 0o444 || info.Size()%4096 != 0 || !filepath.IsAbs(path) {
			t.Errorf("%s has mode %v and size %d", path, info.Mode(), info.Size())
		}
		out, _ := exec.Command(testenv.NeedProgram(t, "e2fsck"), "-fn", path).CombinedOutput()
		if !strings.Contains(string(out), "Pass 5") || len(harmless.ReplaceAll(out, nil)) > 0 {
			t.Fatalf("e2fsck: %s", out)
		}
	}
}

// inPrivateMounts runs f on a thread whose mounts nobody else sees, and which end with it.
func inPrivateMounts(t testing.TB, f func() error) {
	t.Helper()
	testenv.NeedRoot(t)
	check(t, thread.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return err
		}
		return f()
	}))
}

// mounted calls f with the root of img, stacked as a sandbox stacks it.
func mounted(t testing.TB, img Image, f func(root string) error) {
	t.Helper()
	checkLayers(t, img)
	mount, base := testenv.NeedProgram(t, "mount"), t.TempDir()
	mkdir := func(name any) string {
		path := filepath.Join(base, fmt.Sprint(name))
		_ = os.Mkdir(path, 0o755) // the mount says so if it is missing
		return path
	}
	inPrivateMounts(t, func() error {
		var lower []string
		for i, path := range slices.Backward(img.Layers) {
			if out, err := exec.Command(mount, "-t", "ext4", "-o", "ro,nodev,loop", path, mkdir(i)).CombinedOutput(); err != nil {
				return fmt.Errorf("mount: %w: %s", err, out)
			}
			defer unix.Unmount(mkdir(i), unix.MNT_DETACH) //nolint:errcheck // it ends with the thread anyway
			lower = append(lower, mkdir(i))
		}
		if err := unix.Mount("", mkdir("rw"), "tmpfs", 0, ""); err != nil {
			return err
		}
		options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", strings.Join(lower, ":"), mkdir("rw/upper"), mkdir("rw/work"))
		if err := unix.Mount("", mkdir("root"), "overlay", 0, options); err != nil {
			return fmt.Errorf("mount overlay: %w", err)
		}
		defer unix.Unmount(mkdir("root"), unix.MNT_DETACH) //nolint:errcheck // likewise
		return f(mkdir("root"))
	})
}

// A listing describes each path of a tree, as in "- 644 0:0 contents user.name=value".
type listing map[string]string

func describe(typ byte, mode int64, uid, gid int, content string, xattrs map[string]string) string {
	words := []string{strings.TrimSpace(fmt.Sprintf("%c %o %d:%d %s", typ, mode, uid, gid, content))}
	for _, name := range slices.Sorted(maps.Keys(xattrs)) {
		words = append(words, name+"="+xattrs[name])
	}
	return strings.Join(words, " ")
}

func list(root string) (listing, error) {
	found := listing{}
	buf := make([]byte, 4096)
	return found, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == root {
			return err
		}
		st := info.Sys().(*syscall.Stat_t)
		typ, content := info.Mode().Type().String()[0], ""
		switch typ {
		case '-':
			content = string(must(os.ReadFile(path)))
		case 'L':
			content = must(os.Readlink(path))
		case 'D':
			content = fmt.Sprint(unix.Major(st.Rdev), unix.Minor(st.Rdev))
		}
		xattrs := map[string]string{}
		for name := range strings.FieldsFuncSeq(string(buf[:must(unix.Llistxattr(path, buf))]), func(r rune) bool { return r == 0 }) {
			n, err := unix.Lgetxattr(path, name, buf)
			if err != nil {
				return fmt.Errorf("%s of %s: %w", name, path, err)
			}
			xattrs[name] = string(buf[:n])
		}
		found[path[len(root)+1:]] = describe(typ, int64(st.Mode&0o7777), int(st.Uid), int(st.Gid), content, xattrs)
		return nil
	})
}

// wantTree mounts img and compares it with want.
func wantTree(t testing.TB, img Image, want listing) {
	t.Helper()
	var got listing
	mounted(t, img, func(root string) (err error) {
		got, err = list(root)
		return err
	})
	all := maps.Clone(got)
	maps.Copy(all, want)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		if got[path] != want[path] {
			t.Errorf("%q is %.300q, want %.300q", path, got[path], want[path])
		}
	}
}
