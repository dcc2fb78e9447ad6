package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

func TestSweepRemovesADirectoryOnceItsMakerHasDied(t *testing.T) {
	host := Host{StateDir: t.TempDir()}
	dir, err := host.dir("half-made")
	if err != nil {
		t.Fatal(err)
	}
	owner, err := dir.create()
	if err != nil {
		t.Fatal(err)
	}
	survives := func() bool {
		if _, err := host.Sweep(t.Context()); err != nil {
			t.Fatal(err)
		}
		_, err := os.Stat(string(dir))
		return !errors.Is(err, fs.ErrNotExist)
	}
	if !survives() {
		t.Fatal("a directory was swept while its maker held it")
	}
	owner.Close()
	if survives() {
		t.Error("a directory with no manifest and no owner was left")
	}
}

func TestSweepDoesNotCountASandboxThatItCannotDestroy(t *testing.T) {
	host := Host{StateDir: t.TempDir()}
	dir := Dir(host.path("sandboxes", "damaged"))
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		t.Fatal(err)
	}
	manifest := Manifest{Version: manifestVersion, Config: Config{ID: "damaged", Lifetime: Attached}}
	if err := atomicfile.WriteJSON(dir.manifestPath(), manifest); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(dir.join(record.ResultFile), []byte("not JSON"), 0o600); err != nil {
		t.Fatal(err)
	}
	if swept, err := host.Sweep(t.Context()); swept != 0 || err == nil {
		t.Errorf("swept %d, with the error %v", swept, err)
	}
}
