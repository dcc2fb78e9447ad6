package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
)

// finalResult waits for the supervisor to be gone and returns the result that it stored,
// or else recovers from its death. The error is fs.ErrNotExist if the sandbox was destroyed.
func (s *Sandbox) finalResult(ctx context.Context) (record.Result, error) {
	owner, err := pollLock(ctx, string(s.dir))
	if err != nil {
		return record.Result{}, err
	}
	defer owner.Close()
	if s.reaped != nil {
		<-s.reaped
	}
	result, err := record.ReadResult(string(s.dir))
	if errors.Is(err, fs.ErrNotExist) {
		if _, err := s.dir.ReadManifest(); err != nil {
			return record.Result{}, err
		}
		result = s.recoverLost(ctx)
	} else if err != nil {
		return record.Result{}, err
	}
	s.result.Store(&result)
	return result, nil
}

// recoverLost cleans up after a supervisor that died, and gives the sandbox a result.
func (s *Sandbox) recoverLost(ctx context.Context) record.Result {
	result := s.manifest.NewResult()
	if s.dir.readOutcome(&result) {
		result.Note("the sandbox's supervisor could store no more of the result than the outcome")
	} else {
		result.Outcome, result.ExitCode = record.Lost, record.ExitFailure
		result.Note("the sandbox's supervisor ended before the command did")
	}
	if log, _ := os.ReadFile(s.dir.logPath()); len(log) > 0 {
		firstLine, _, _ := bytes.Cut(log, []byte("\n"))
		result.Note(string(firstLine))
	}
	cleanUpErr := s.dir.CleanUp(ctx, s.manifest)
	if err := errors.Join(cleanUpErr, ebpf.Sweep(), blockqueue.Sweep()); err != nil {
		result.Note(err.Error())
	}
	// Errors from here on are ignored, since the caller gets the result either way.
	_, _ = record.Read(s.manifest.RecordDir, func(e record.Event) {
		if e.Type == record.TypeStart {
			result.StartedAt = e.Time
		}
	})
	disks := s.manifest.Host.KeptDisks()
	if sealed, err := record.ReadResult(s.manifest.RecordDir); err == nil {
		// The supervisor died just after it sealed the record.
		if sealed.KeptDisk == "" {
			s.manifest.discardDisk(sealed)
		}
		return sealed
	}
	if disks.Has(s.manifest.DiskName()) {
		result.Omit("the task's work", "its supervisor did not seal it into the record")
	}
	s.manifest.NoteSaved(ctx, &result)
	result.SealedLate = true
	result.Note("the record was ended and sealed afterwards")
	log, _ := record.OpenLog(s.manifest.RecordDir)
	s.dir.revokeAbandoned(ctx, log, &result)
	_ = s.dir.Finalize(s.manifest, log, &result)
	return result
}

// outcomePath names a symbolic link whose text is the outcome of a sandbox whose disk had
// no room for a result. The text of a short link is kept in its inode, so it can be written
// on a full disk. The link's name is part of the stored format.
func (d Dir) outcomePath() string { return d.join("epitaph") }

func (d Dir) writeOutcome(r record.Result) error {
	return os.Symlink(fmt.Sprint(r.Outcome, " ", r.ExitCode, " ", r.Signal), d.outcomePath())
}

// readOutcome completes r from the link, and reports whether there is one.
func (d Dir) readOutcome(r *record.Result) bool {
	text, _ := os.Readlink(d.outcomePath())
	_, err := fmt.Sscan(text, &r.Outcome, &r.ExitCode, &r.Signal)
	return err == nil
}
