package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// hold locks the whole store: pulls share it, and Prune has it alone.
func (s *Store) hold(ctx context.Context, mode flock.Mode) (*os.File, error) {
	return flock.Open(ctx, s.dir, mode)
}

// A job is the sole right, among all processes, to do one piece of work, and a
// directory to do it in.
//
// All who want the job share a lock on the directory, and the last to leave removes
// it. So whoever takes over from a cancelled or killed holder finds what that one had
// downloaded, and nothing stays when nobody does.
type job struct {
	dir      string
	interest *os.File // the directory, locked shared
	turn     *os.File // a file in it, locked exclusively
}

// join keeps the directory of the job named k until leave is called, and takes no turn.
func (s *Store) join(ctx context.Context, k string) (*job, error) {
	j := &job{dir: s.path(workDir, k)}
	for {
		err := os.Mkdir(j.dir, 0o700)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		if j.interest, err = flock.Open(ctx, j.dir, flock.Shared); err == nil {
			if flock.StillAt(j.interest, j.dir) {
				return j, nil
			}
			j.interest.Close() // the last to leave removed it meanwhile
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
}

// begin waits for the job named k.
func (s *Store) begin(ctx context.Context, k string, waiting func()) (*job, error) {
	j, err := s.join(ctx, k)
	if err != nil {
		return nil, err
	}
	if j.turn, err = os.Create(filepath.Join(j.dir, "turn")); err == nil {
		err = flock.Wait(ctx, j.turn, flock.Exclusive, waiting)
	}
	if err != nil {
		j.end()
		return nil, err
	}
	return j, nil
}

func (j *job) end() {
	j.turn.Close()
	j.leave()
}

func (j *job) leave() {
	flock.Release(j.interest)
	removeIfIdle(j.dir)
}

// scratch returns an empty file that has no name, and so goes when it is closed.
func (j *job) scratch() (*os.File, error) {
	f, err := os.CreateTemp(j.dir, "scratch")
	if err == nil {
		_ = os.Remove(f.Name()) // or it goes with the directory
	}
	return f, err
}

// publish puts a read-only file at path, whole or not at all.
func (j *job) publish(path string, fill func(*os.File) error) error {
	f, err := os.CreateTemp(j.dir, "new")
	if err != nil {
		return err
	}
	defer f.Close()
	if err = fill(f); err == nil {
		err = errors.Join(f.Chmod(0o444), f.Sync())
	}
	if err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

// sweep removes the directories of jobs whose processes were killed.
func (s *Store) sweep() {
	entries, _ := os.ReadDir(s.path(workDir))
	for _, e := range entries {
		removeIfIdle(s.path(workDir, e.Name()))
	}
}

// removeIfIdle removes a job's directory unless somebody wants the job. What it fails
// to remove, the next sweep tries again.
func removeIfIdle(dir string) {
	f, err := os.Open(dir)
	if err != nil {
		return
	}
	defer f.Close()
	if flock.Try(f, flock.Exclusive) == nil && flock.StillAt(f, dir) {
		_ = os.RemoveAll(dir)
	}
}
