package initramfs_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/initramfs"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestBusyBoxUnpacksIt(t *testing.T) {
	testenv.NeedRoot(t) // to make the device node
	busybox := testenv.NeedProgram(t, "busybox")

	// Names and contents of every length modulo four, as each is padded to that.
	var files []initramfs.File
	for n := range 5 {
		files = append(files, initramfs.File{Name: "a/b/f" + strings.Repeat("x", n), Mode: 0o750, Data: bytes.Repeat([]byte{'y'}, n)})
	}
	var archive bytes.Buffer
	if err := initramfs.Write(&archive, files); err != nil {
		t.Fatal(err)
	}
	t.Chdir(t.TempDir())
	cpio := exec.Command(busybox, "cpio", "-i") // without -d: the kernel makes no directories either
	cpio.Stdin = &archive
	if out, err := cpio.CombinedOutput(); err != nil {
		t.Fatalf("cpio: %v: %s", err, out)
	}

	for _, f := range files {
		data, err := os.ReadFile(f.Name)
		if err != nil || !slices.Equal(data, f.Data) {
			t.Fatalf("%s holds %q (%v), want %q", f.Name, data, err, f.Data)
		}
		if info, _ := os.Stat(f.Name); info.Mode() != f.Mode {
			t.Errorf("%s has mode %v, want %v", f.Name, info.Mode(), f.Mode)
		}
	}
	var console syscall.Stat_t
	if err := syscall.Stat("dev/console", &console); err != nil || console.Mode&syscall.S_IFMT != syscall.S_IFCHR || console.Rdev != 5<<8|1 {
		t.Errorf("dev/console has mode %o and device %#x (%v), want character device 5:1", console.Mode, console.Rdev, err)
	}
}

func TestUncleanNames(t *testing.T) {
	for _, name := range []string{"", ".", "/init", "../init", "a//b"} {
		err := initramfs.Write(io.Discard, []initramfs.File{{Name: name}})
		if err == nil || !strings.Contains(err.Error(), fmt.Sprintf("%q", name)) {
			t.Errorf("%q: got %v, want an error that names it", name, err)
		}
	}
}

func TestWriteErrorIsReported(t *testing.T) {
	r, w := io.Pipe()
	r.Close()
	if err := initramfs.Write(w, nil); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}
