package machine

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// formatted makes a disk, has e2fsck check it, and returns its UUID.
func formatted(t *testing.T, size plan.Size, cacheDir string) []byte {
	t.Helper()
	path := filepath.Join(t.TempDir(), "disk")
	if err := reserve(path, size); err != nil {
		t.Fatal(err)
	}
	if err := format(t.Context(), path, size, cacheDir); err != nil {
		t.Fatal(err)
	}
	if said, err := exec.Command("/sbin/e2fsck", "-fn", path).CombinedOutput(); err != nil {
		t.Fatalf("e2fsck: %v: %s", err, said)
	}
	disk, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer disk.Close()
	uuid := make([]byte, 16)
	if _, err := disk.ReadAt(uuid, 1024+0x68); err != nil {
		t.Fatal(err)
	}
	return uuid
}

func onlyFile(t *testing.T, dir string) string {
	t.Helper()
	files, _ := filepath.Glob(dir + "/*")
	if len(files) != 1 {
		t.Fatalf("the cache holds %q, want one file", files)
	}
	return files[0]
}

func TestLaterDisksAreCopiedAndHaveTheirOwnUUIDs(t *testing.T) {
	const size = 300*plan.MiB + 4*plan.KiB // of several block groups
	cache := t.TempDir()
	first := formatted(t, size, cache)

	broken := t.TempDir()
	if err := os.Symlink("/bin/false", filepath.Join(broken, "mkfs.ext4")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", broken)
	second, third := formatted(t, size, cache), formatted(t, size, cache)
	if bytes.Equal(first, second) || bytes.Equal(second, third) {
		t.Errorf("the UUIDs %x, %x and %x are not all different", first, second, third)
	}
	if err := format(t.Context(), filepath.Join(broken, "disk"), 2*size, cache); err == nil {
		t.Error("a disk of another size was made without mkfs")
	}
}

func TestADamagedBlankIsReplaced(t *testing.T) {
	otherCache := t.TempDir()
	formatted(t, 64*plan.MiB, otherCache)
	other, err := os.ReadFile(onlyFile(t, otherCache))
	if err != nil {
		t.Fatal(err)
	}
	cache := t.TempDir()
	formatted(t, 16*plan.MiB, cache)
	path := onlyFile(t, cache)
	for name, damage := range map[string]func([]byte) []byte{
		"empty":           func([]byte) []byte { return nil },
		"short of a page": func(b []byte) []byte { return b[entrySize:] },
		"changed":         func(b []byte) []byte { b[entrySize+offsetSize]++; return b },
		"of another size": func([]byte) []byte { return other },
	} {
		good, err := os.ReadFile(path)
		if err == nil {
			err = os.WriteFile(path, damage(good), 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
		formatted(t, 16*plan.MiB, cache)
		if _, ok := readBlank(path); !ok {
			t.Fatalf("a blank that is %s was not replaced", name)
		}
	}
}
