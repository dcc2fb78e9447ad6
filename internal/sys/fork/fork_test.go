package fork

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// run returns what a script's process wrote, and the error of its start.
func run(t *testing.T, s *Script) (string, error) {
	output, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		return "", err
	}
	defer output.Close()
	runtime.GC() // which must leave the arguments alone
	child, err := s.Start(Attr{Stdio: [3]*os.File{output, output, output}})
	if err != nil {
		return "", err
	}
	if err := child.Await(); err != nil {
		return "", err
	}
	if state, err := child.Wait(); err != nil || !state.Success() {
		t.Errorf("the child ended with %v, %v", state, err)
	}
	written, err := os.ReadFile(output.Name())
	return string(written), err
}

func TestAProgramGetsWhatTheScriptPreparedAndNoOtherFile(t *testing.T) {
	leaked, err := unix.Open(os.DevNull, unix.O_RDONLY, 0) // without close-on-exec
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(leaked)
	var children sync.WaitGroup
	for range 8 {
		children.Go(func() {
			var s Script
			s.Call("change directory", unix.SYS_CHDIR, s.String("/proc"))
			s.Exec("/bin/sh", []string{"sh", "-c", `echo $PWD $WORD $0; ls /proc/$$/fd; true`, "name"}, []string{"WORD=word"})
			const want = "/proc word name\n0\n1\n2\n"
			if got, err := run(t, &s); err != nil || got != want {
				t.Errorf("got %q, %v; want %q", got, err, want)
			}
		})
	}
	children.Wait()
}

func TestAScriptStopsAtTheCallThatFails(t *testing.T) {
	later := filepath.Join(t.TempDir(), "later")
	var s Script
	s.Call("first", unix.SYS_CHDIR, s.String("/"))
	s.Call("second", unix.SYS_CHDIR, s.String("/no/such"))
	s.Call("third", unix.SYS_MKDIRAT, 0, s.String(later), 0o700)
	_, err := run(t, &s)
	if failed, ok := errors.AsType[*Error](err); !ok || *failed != (Error{"second", unix.ENOENT}) {
		t.Errorf("got %v, want the second call's failure", err)
	}
	if _, err := os.Stat(later); err == nil {
		t.Error("the third call was made")
	}
}

func TestAChildGoesOnAfterItIsReady(t *testing.T) {
	var s Script
	s.Ready()
	s.Call("write", unix.SYS_WRITE, 1, s.String("later"), 5)
	if got, err := run(t, &s); err != nil || got != "later" {
		t.Errorf("got %q, %v", got, err)
	}
}
