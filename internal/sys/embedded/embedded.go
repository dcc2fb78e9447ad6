// Package embedded installs and finds the programs that a sandbox is made of. They are all inside
// the paddock binary, so Paddock is one file, and no process meets a helper from another build,
// which could overlook a restriction in what it is handed.
//
// Paddock writes them to a directory of its build's own. All supervisors of the build run from
// there, and so share their pages, and they find the other programs beside themselves.
package embedded

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/self"
)

// A Program is one of the embedded executables.
type Program string

// Each is apart from the others, since all that is linked in costs every start time and memory.
const (
	Agent      Program = "paddock-guest"
	Fetcher    Program = "paddock-fetch" // checks out a git repository
	Gateway    Program = "paddock-gateway"
	Supervisor Program = "paddock-supervisor"
)

var all = []Program{Agent, Fetcher, Gateway, Supervisor}

var errMissing = errors.New("this paddock was built without its supervisor, guest agent or gateway; build it with `make build`")

var (
	contents  fs.FS  // in paddock, has each program as bin/NAME
	inherited *Build // in a supervisor, the build that it runs from
)

// Provide hands over the programs. Paddock calls it before anything else.
func Provide(files fs.FS) { contents = files }

// Inherit takes the programs to be those beside this one, and keeps them for as long as it runs.
// A supervisor calls it before anything else.
func Inherit() error {
	path, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find the supervisor's program: %w", err)
	}
	inherited, err = open(filepath.Dir(filepath.Dir(path)))
	return err
}

// Path returns the executable of a supervisor's helper, which is alone in its directory.
func (p Program) Path() (string, error) {
	if inherited == nil {
		return "", errMissing
	}
	return inherited.Path(p), nil
}

// Bytes is [Build.Bytes] for a supervisor's own build.
func (p Program) Bytes() ([]byte, error) {
	if inherited == nil {
		return nil, errMissing
	}
	return inherited.Bytes(p)
}

// A Build is the installed programs of one paddock binary. Its directory is locked until it is
// closed, so that a clean-up of the cache leaves it.
type Build struct{ dir *os.File }

func open(dir string) (*Build, error) {
	lock, err := flock.BlockOpen(dir, flock.Shared)
	if err != nil {
		return nil, fmt.Errorf("keep Paddock's programs: %w", err)
	}
	if err := checkPrivate(lock); err != nil {
		flock.Release(lock)
		return nil, err
	}
	return &Build{lock}, nil
}

// checkPrivate refuses a directory in which another user could have put programs for root to run.
func checkPrivate(dir *os.File) error {
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	if int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode()&0o022 != 0 {
		return fmt.Errorf("another user can change Paddock's programs in %s: remove that directory, and keep others out of the state directory", dir.Name())
	}
	return nil
}

// Install returns this process's build, and writes to cacheDir whichever of its programs are not there.
func Install(cacheDir string) (*Build, error) {
	if inherited != nil {
		return open(inherited.dir.Name())
	}
	if contents == nil {
		return nil, errMissing
	}
	if err := CheckExec(cacheDir); err != nil {
		return nil, err
	}
	identity, err := self.Identity()
	if err != nil {
		return nil, err
	}
	b, err := create(filepath.Join(cacheDir, "programs-"+identity))
	if err != nil {
		return nil, err
	}
	for _, p := range all {
		if err := b.write(p); err != nil {
			b.Close()
			return nil, fmt.Errorf("install %s: %w", p, err)
		}
	}
	return b, nil
}

// create opens a build's directory, and makes it if it is missing or a clean-up is just removing it.
func create(dir string) (*Build, error) {
	for {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		b, err := open(dir)
		switch {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return nil, err
		case flock.StillAt(b.dir, dir):
			return b, nil
		default:
			b.Close()
		}
	}
}

func (b *Build) write(p Program) error {
	path := b.Path(p)
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	executable, err := contents.Open("bin/" + string(p))
	if err != nil {
		return errMissing
	}
	defer executable.Close()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	// If two wrote it, the processes of one would share no pages with those of the other.
	lock, err := flock.BlockOpen(filepath.Dir(path), flock.Exclusive)
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	// A child that is forked meanwhile would hold the file open for writing, so that it could not be run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return atomicfile.Write(path, 0o555, func(w io.Writer) error {
		_, err := io.Copy(w, executable)
		return err
	})
}

// Path returns a program's executable, which is alone in its directory.
func (b *Build) Path(p Program) string { return filepath.Join(b.dir.Name(), string(p), string(p)) }

// Bytes returns a program's executable. It is mapped for good, and must not be changed.
func (b *Build) Bytes(p Program) ([]byte, error) {
	path := b.Path(p)
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	executable, err := syscall.Mmap(int(file.Fd()), 0, int(info.Size()), syscall.PROT_READ, syscall.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", path, err)
	}
	return executable, nil
}

// Supervisor prepares a run of the supervisor. It goes by the name of the paddock that it came from.
func (b *Build) Supervisor(args ...string) *exec.Cmd {
	return &exec.Cmd{
		Path: b.Path(Supervisor), Args: append([]string{Origin()}, args...),
		Env: append(os.Environ(), "GOMAXPROCS=2"), // Go keeps threads and part of the heap for each processor
	}
}

// Close lets the build be removed, unless another process has it open.
func (b *Build) Close() { flock.Release(b.dir) }

// Origin returns where the paddock binary was when it started, with links resolved, or "".
func Origin() string {
	if inherited != nil {
		return os.Args[0]
	}
	path, _ := os.Executable()
	return path
}
