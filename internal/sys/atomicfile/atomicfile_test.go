package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestSweepRemovesOnlyAbandonedDrafts(t *testing.T) {
	dir := t.TempDir()
	files := []struct {
		name  string
		age   time.Duration
		stays bool
	}{
		{"file", time.Hour, true},
		{".file.1", time.Hour, false},
		{".file.2", 0, true},
		{".other.1", time.Hour, true},
	}
	for _, f := range files {
		path, then := filepath.Join(dir, f.name), time.Now().Add(-f.age)
		if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Chtimes(path, then, then)); err != nil {
			t.Fatal(err)
		}
	}
	if err := Sweep(filepath.Join(dir, "file")); err != nil {
		t.Fatal(err)
	}
	for _, f := range files {
		if _, err := os.Stat(filepath.Join(dir, f.name)); (err == nil) != f.stays {
			t.Errorf("%s: should stay is %t, and stat gave %v", f.name, f.stays, err)
		}
	}
}
