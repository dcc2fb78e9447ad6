package image

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const (
	plainDir  = "d 755 0:0"
	plainFile = "- 644 0:0"
	// netRaw is cap_net_raw=ep, as ping has it.
	netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
)

// acl returns an access control list of tag, permission and ID triples.
func acl(entries ...[3]int32) string {
	b := []byte{2, 0, 0, 0}
	for _, e := range entries {
		b = binary.LittleEndian.AppendUint32(b, uint32(e[0]|e[1]<<16))
		b = binary.LittleEndian.AppendUint32(b, uint32(e[2]))
	}
	return string(b)
}

func TestWhatTheSandboxSees(t *testing.T) {
	long, big := strings.Repeat("n", 255), strings.Repeat("v", 200)
	shared := acl([3]int32{1, 6, -1}, [3]int32{2, 4, 1234}, [3]int32{4, 4, -1}, [3]int32{16, 4, -1}, [3]int32{32, 4, -1})
	many := map[string]string{"user.aaaa": big, "user.z": big, "trusted.b": big, "security.x": big, "user.mm": big, "user.empty": ""}
	twice := files{{Name: "a", Body: "1"}, {Name: ".wh.b"}}
	for name, c := range map[string]struct {
		layers []files
		want   listing
	}{
		"no layers":    {nil, nil},
		"empty layers": {[]files{{}, {{Name: "a"}}, {}}, listing{"a": plainFile}},
		"deleted and added again": {
			[]files{
				{{Name: "f", Body: "old"}, dir("d", 0), {Name: "d/old"}, {Name: "gone"}},
				{{Name: ".wh.f"}, {Name: ".wh.gone"}, dir("d", 0), {Name: "d/.wh..wh..opq"}},
				{{Name: "f", Body: "new"}, {Name: "d/new"}},
			},
			listing{"f": plainFile + " new", "d": plainDir, "d/new": plainFile},
		},
		"a whiteout spares its own layer": {
			[]files{
				{{Name: "a/old"}, {Name: "b/old"}},
				{{Name: ".wh.a"}, {Name: "a/new"}, {Name: "b/new"}, {Name: ".wh.b"}, {Name: "c"}, {Name: ".wh.c"}},
			},
			listing{"a": plainDir, "a/new": plainFile, "b": plainDir, "b/new": plainFile, "c": plainFile},
		},
		"a whiteout with nothing below": {[]files{{{Name: "d/.wh.x"}}}, listing{"d": plainDir}},
		"an opaque root":                {[]files{{{Name: "a"}}, {{Name: ".wh..wh..opq"}, {Name: "b"}}}, listing{"b": plainFile}},
		"a repeated layer":              {[]files{twice, {{Name: "a", Body: "2"}, {Name: "b"}}, twice}, listing{"a": plainFile + " 1"}},
		"duplicates": {
			[]files{{{Name: "a", Body: "1"}, hardlink("l", "a"), {Name: "a", Body: "2"}, {Name: "d/x"}, {Name: "d"}, {Name: "e"}, dir("e", 0)}},
			listing{"a": plainFile + " 2", "l": plainFile + " 1", "d": plainFile, "e": plainDir},
		},
		"implied parents": {
			[]files{{dir("tmp", 0o1777), {Name: "home/u", Type: tar.TypeDir, UID: 7, Mode: 0o700}}, {{Name: "tmp/x"}, {Name: "home/u/v/x"}}},
			listing{"tmp": "d 1777 0:0", "tmp/x": plainFile, "home": plainDir, "home/u": "d 700 7:0", "home/u/v": plainDir, "home/u/v/x": plainFile},
		},
		"names stay inside": {
			[]files{{{Name: "../../a"}, {Name: "/b"}, {Name: "./x/../c"}, symlink("up", "../../.."), {Name: "up/d"}, hardlink("e", "../../a")}},
			listing{"a": plainFile, "b": plainFile, "c": plainFile, "d": plainFile, "e": plainFile, "up": "L 777 0:0 ../../.."},
		},
		"attributes": {
			[]files{{
				{Name: "ping", Xattrs: map[string]string{"security.capability": netRaw}},
				{Name: "su", Mode: 0o4755}, {Name: "shadow", Mode: testimage.NoAccess},
				{Name: "owned", UID: 1234, GID: 4000000000}, {Name: "pipe", Type: tar.TypeFifo},
				{Name: "many", Body: "x", Xattrs: many}, {Name: "acl", Xattrs: map[string]string{"system.posix_acl_access": shared}},
			}},
			listing{
				"ping": plainFile + " security.capability=" + netRaw, "su": "- 4755 0:0", "shadow": "- 0 0:0",
				"owned": "- 644 1234:4000000000", "pipe": "p 644 0:0", "many": describe('-', 0o644, 0, 0, "x", many),
				"acl": plainFile + " system.posix_acl_access=" + shared,
			},
		},
		"a layer's overlay attributes do nothing": {
			[]files{{{Name: "d/a"}}, {{Name: "d", Type: tar.TypeDir, Xattrs: map[string]string{
				"trusted.overlay.opaque": "y", "trusted.overlay.redirect": "/x", "com.apple.provenance": "x",
			}}}},
			listing{"d": plainDir, "d/a": plainFile},
		},
		"long and odd names": {
			[]files{{{Name: long}, {Name: "\xff\n\\"}, symlink("59", long[:59]), symlink("60", long[:60]), symlink("max", strings.Repeat("x", 4095))}},
			listing{
				long: plainFile, "\xff\n\\": plainFile, "59": "L 777 0:0 " + long[:59], "60": "L 777 0:0 " + long[:60],
				"max": "L 777 0:0 " + strings.Repeat("x", 4095),
			},
		},
		"its own lost+found":   {[]files{{{Name: "lost+found/a"}}, {}}, listing{"lost+found": plainDir, "lost+found/a": plainFile}},
		"lost+found as a file": {[]files{{{Name: "lost+found"}, hardlink("z", "lost+found")}}, listing{"lost+found": plainFile, "z": plainFile}},
		"lost+found deleted":   {[]files{{{Name: "lost+found/a"}}, {{Name: ".wh.lost+found"}}}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			wantTree(t, mustPull(t, NewStore(t.TempDir()), layoutOf(t, imageOf(c.layers...))), c.want)
		})
	}
}

func TestBadLayersAreRefused(t *testing.T) {
	for want, entries := range map[string]files{
		"not a file earlier in the same layer": {hardlink("a", "missing")},
		`hard link to "d"`:                     {dir("d", 0), hardlink("d/a", "d")},
		`"f" is not a directory`:               {{Name: "f"}, {Name: "f/x"}},
		"too many levels of symbolic links":    {symlink("a", "a"), {Name: "a/x"}},
		"the root must be a directory":         {symlink("..", "/etc")},
		"the whiteout names no file":           {{Name: "d/.wh..."}},
		"a whiteout cannot be a directory":     {symlink("s", ".wh.x"), {Name: "s/y"}},
		"limit of 255 bytes":                   {{Name: strings.Repeat("n", 256)}},
		"limit of 4095 bytes":                  {{Name: strings.Repeat(strings.Repeat("n", 200)+"/", 21) + "x"}},
		"limit of 256 levels":                  {{Name: strings.Repeat("d/", 256) + "x"}},
		"needs a target":                       {symlink("a", "")},
		"owner -1:0 is out of range":           {{Name: "a", UID: -1}},
		"unknown entry type":                   {{Name: "a", Type: 'Z'}},
		"could not fit xattr":                  {{Name: "a", Xattrs: map[string]string{"user.a": strings.Repeat("x", 5000)}}},
		"malformed access control list":        {{Name: "a", Xattrs: map[string]string{"system.posix_acl_access": acl([3]int32{2, 4, 0})}}},
	} {
		t.Run(want, func(t *testing.T) {
			s := NewStore(t.TempDir())
			_, err := s.Pull(t.Context(), layoutOf(t, imageOf(entries)), nil)
			wantError(t, err, want)
			wantNothingStored(t, s)
		})
	}
}

// sparseImage returns a reference to an image whose file "holes" ends in "end" at size.
func sparseImage(t *testing.T, size int64, format string) string {
	src := t.TempDir()
	f := must(os.Create(filepath.Join(src, "holes")))
	defer f.Close()
	must(f.WriteAt([]byte("end"), size-3))
	archive := must(exec.Command(testenv.NeedProgram(t, "tar"), "-cS", "--format", format, "-C", src, "holes").Output())
	return layoutOf(t, must(mutate.AppendLayers(imageOf(), static.NewLayer(archive, types.OCIUncompressedLayer))))
}

func TestSparseFiles(t *testing.T) {
	const size = 130 << 20 // more than a block group, and than an extent
	for _, format := range []string{"gnu", "pax"} {
		img := mustPull(t, NewStore(t.TempDir()), sparseImage(t, size, format))
		if used := must(os.Stat(img.Layers[0])).Sys().(*syscall.Stat_t).Blocks * 512; used > size/10 {
			t.Errorf("the layer takes %d bytes of disk", used)
		}
		mounted(t, img, func(root string) error {
			f, tail := must(os.Open(root+"/holes")), make([]byte, 4)
			defer f.Close()
			if _, err := f.ReadAt(tail, size-4); string(tail) != "\x00end" {
				return fmt.Errorf("the file ends in %q: %w", tail, err)
			}
			return nil
		})
	}
	_, err := NewStore(t.TempDir()).Pull(t.Context(), sparseImage(t, 33<<30, "gnu"), nil)
	wantError(t, err, "limit of 32 GiB")
}

func TestManyFiles(t *testing.T) {
	entries := files{{Name: "lost+found"}}
	for i := range 33000 { // more inodes than a group holds
		entries = append(entries, file{Name: fmt.Sprint(i%400, "/", i)})
	}
	checkLayers(t, mustPull(t, NewStore(t.TempDir()), layoutOf(t, imageOf(entries))))
}

func TestDeepPaths(t *testing.T) {
	deepest := func(i int) file { return file{Name: fmt.Sprint(i, strings.Repeat("/d", 255))} }
	s := NewStore(t.TempDir())
	checkLayers(t, mustPull(t, s, layoutOf(t, imageOf(files{deepest(0)}))))

	var bomb files // each entry implies 255 more
	for i := range 4097 {
		bomb = append(bomb, deepest(i))
	}
	_, err := s.Pull(t.Context(), layoutOf(t, imageOf(bomb)), nil)
	wantError(t, err, "limit of 1048576 entries")
}

func TestImagesShareLayers(t *testing.T) {
	var layers []files
	for i := range 40 {
		layers = append(layers, files{{Name: fmt.Sprint(i)}})
	}
	s := NewStore(t.TempDir())
	deep := mustPull(t, s, layoutOf(t, imageOf(layers...)))
	checkLayers(t, deep)
	shallow := mustPull(t, s, layoutOf(t, imageOf(layers[:14]...)))
	if !slices.Equal(shallow.Layers, deep.Layers[:14]) {
		t.Errorf("the base is stored twice: %q and %q", shallow.Layers, deep.Layers)
	}
	if rebased := mustPull(t, s, layoutOf(t, imageOf(layers[5], layers[2]))); rebased.Layers[1] != deep.Layers[2] {
		t.Error("a layer on another base is stored twice")
	}
	if n := len(stored(s, layersDir, "*.ext4")); n != 15 {
		t.Errorf("the store has %d filesystems, want 15", n)
	}
}

func TestFullDisk(t *testing.T) {
	small := t.TempDir()
	// The first fills the disk as it is read, and the second as it is converted.
	refs := []string{
		layoutOf(t, imageOf(files{{Name: "big", Body: strings.Repeat("x", 5<<20)}})),
		layoutOf(t, imageOf(files{{Name: "big", Body: strings.Repeat("x", 3<<20)}})),
	}
	fits := layoutOf(t, imageOf(files{{Name: "small"}}))
	// Pull uses other threads, so the mount must be visible to all.
	testenv.NeedRoot(t)
	check(t, unix.Mount("", small, "tmpfs", 0, "size=4m"))
	t.Cleanup(func() { check(t, unix.Unmount(small, unix.MNT_DETACH)) })
	s := NewStore(small)
	for _, ref := range refs {
		_, err := s.Pull(t.Context(), ref, nil)
		wantError(t, err, "is full")
		if !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("%v is not ENOSPC", err)
		}
		wantNothingStored(t, s)
	}
	checkLayers(t, mustPull(t, s, fits))
}
