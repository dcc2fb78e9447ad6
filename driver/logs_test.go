package driver

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
)

func TestLogsThatADeadPluginOpenedAreNotUsedAgain(t *testing.T) {
	alloc := t.TempDir()
	if err := os.MkdirAll(filepath.Join(alloc, "task", "private"), 0o700); err != nil {
		t.Fatal(err)
	}
	open := func(attempt string) error {
		l := &logs{task: &pb.TaskConfig{Id: attempt, Name: "task", AllocDir: alloc, StdoutPath: os.DevNull, StderrPath: os.DevNull}}
		defer l.close()
		return l.open(t.Context())
	}
	if err := open("first"); err != nil {
		t.Fatal(err)
	}
	if err := open("first"); err == nil || !strings.Contains(err.Error(), "stopped reading") {
		t.Errorf("opening an attempt's logs again gave %v", err)
	}
	if err := open("second"); err != nil {
		t.Errorf("the next attempt: %v", err)
	}
}
