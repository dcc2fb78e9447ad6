package sandbox

import (
	"errors"
	"io/fs"
	"os"
	"testing"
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
