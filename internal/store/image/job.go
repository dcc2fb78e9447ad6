package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// A job is the sole right, among all processes, to do one piece of work, and a
// directory to do it in.
//
// All who want the job share a lock on the directory, and the last to leave removes
// it. So whoever takes over from a cancelled or killed holder finds what that one had
// downloaded, and nothing stays when nobody does.
type job struct {
	dir     string
	dirLock *os.File // the directory, locked shared
	jobLock *os.File // a file in it, locked exclusively
}

// joinJob keeps the directory of the job named k until leave is called, without locking the job.
func (s *Store) joinJob(ctx context.Context, k string) (*job, error) {
	j := &job{dir: s.path(workDir, k)}
	for {
		err := os.Mkdir(j.dir, 0o700)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		// The last process to leave may remove the directory at any point until it is locked.
		j.dirLock, err = flock.Open(ctx, j.dir, flock.Shared)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		if flock.StillAt(j.dirLock, j.dir) {
			return j, nil
		}
		j.dirLock.Close()
	}
}

// lockJob waits until it has the job named k to itself. It calls waiting, if not nil, meanwhile.
func (s *Store) lockJob(ctx context.Context, k string, waiting func()) (*job, error) {
	j, err := s.joinJob(ctx, k)
	if err != nil {
		return nil, err
	}
	j.jobLock, err = os.Create(filepath.Join(j.dir, "turn"))
	if err == nil {
		err = flock.Wait(ctx, j.jobLock, flock.Exclusive, waiting)
	}
	if err != nil {
		j.end()
		return nil, err
	}
	return j, nil
}

func (j *job) end() {
	j.jobLock.Close()
	j.leave()
}

func (j *job) leave() {
	flock.Release(j.dirLock)
	removeIfIdle(j.dir)
}

// scratchFile returns an empty file in dir that has no name, and so goes when it is closed.
func scratchFile(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, "scratch")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(f.Name()) // or it goes with the directory
	return f, nil
}

// publish puts a read-only file at path, whole or not at all.
func (j *job) publish(path string, fill func(*os.File) error) error {
	f, err := os.CreateTemp(j.dir, "new")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name()) // unless it has been renamed
	defer f.Close()
	if err := fill(f); err != nil {
		return err
	}
	if err := f.Chmod(0o444); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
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
	f, err := flock.TryOpen(dir, flock.Exclusive)
	if err != nil {
		return
	}
	defer f.Close()
	if flock.StillAt(f, dir) {
		_ = os.RemoveAll(dir)
	}
}
