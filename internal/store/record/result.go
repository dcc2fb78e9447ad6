// Package record writes and reads what a sandbox leaves behind: result.json,
// which says how it ended, audit.jsonl, a hash chain of what it did, and seal.json,
// the node's signature on both.
package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Version is the format of the records that this build writes.
const Version = 1

// The files of a record.
const (
	ResultFile = "result.json"
	AuditFile  = "audit.jsonl"
	SealFile   = "seal.json"
)

// Parts returns the files of a record in the order in which to copy them, so that a
// copy with a result is whole.
func Parts() []string { return []string{AuditFile, SealFile, ResultFile} }

// The labels that tie a result to the Nomad task that it is of.
const (
	LabelAlloc = "nomad.alloc"
	LabelTask  = "nomad.task"
)

// The labels by which a sandbox that a client started on this machine is known.
const (
	LabelLocalName      = "paddock.name"
	LabelLocalNamespace = "paddock.namespace"
)

// An Outcome says why a sandbox ended.
type Outcome string

// The outcomes.
const (
	Exited      Outcome = "exited"       // the command ended by itself, or on its stop signal
	Timeout     Outcome = "timeout"      // the wall-clock limit
	CPUTime     Outcome = "cpu_time"     // the CPU-time limit
	OOM         Outcome = "oom"          // the memory limit
	OutputLimit Outcome = "output_limit" // the limit on standard output and error
	Killed      Outcome = "killed"       // a stop that had to be forced
	Lost        Outcome = "lost"         // the sandbox ended before the command did
	StartFailed Outcome = "start_failed" // the command never ran
)

// Exit codes that do not come from the command.
const (
	ExitTimeLimit     = 124
	ExitFailure       = 125
	ExitCannotExecute = 126
	ExitNotFound      = 127
	ExitSignalBase    = 128
)

// A Result is the content of result.json.
type Result struct {
	Version int     `json:"version"`
	ID      string  `json:"id"`
	Outcome Outcome `json:"outcome"`
	// ExitCode is what a shell would report: the command's status, 128 plus
	// Signal, or one of the Exit constants.
	ExitCode int `json:"exit_code"`
	Signal   int `json:"signal,omitempty"`
	// Crashed says that a Lost sandbox was brought down from inside, and not by the host.
	Crashed bool `json:"crashed,omitempty"`
	// Message explains any outcome but Exited, and names a limit that the
	// workload ran into on its way to Exited.
	Message string `json:"message,omitempty"`

	Labels      map[string]string `json:"labels,omitempty"`
	Plan        plan.Plan         `json:"plan"`
	ImageDigest string            `json:"image_digest,omitempty"`
	// MountDigests are those of the plan's image mounts, in their order.
	MountDigests []string `json:"image_mount_digests,omitempty"`
	// Machine names the isolation and its version.
	Machine string `json:"machine,omitempty"`

	CreatedAt time.Time     `json:"created_at"`
	StartedAt time.Time     `json:"started_at,omitzero"` // of the command; the timeout runs from here
	EndedAt   time.Time     `json:"ended_at"`
	Usage     summary.Usage `json:"usage"`
	// Models are the tokens that its requests used.
	Models []summary.ModelTotal `json:"models,omitempty"`
	// Packages are those that it downloaded from registries. MorePackages says that the audit log has more.
	Packages     []summary.Package `json:"packages,omitempty"`
	MorePackages bool              `json:"more_packages,omitempty"`

	// Snapshot is the one that the sandbox started from, if any.
	Snapshot *Snapshot `json:"snapshot,omitempty"`

	// SavedAs is the snapshot of a sandbox that ended while it was paused to disk, and was not meant to.
	SavedAs string `json:"saved_as,omitempty"`

	// Workspace and Verifier are nil for a task that had none.
	Workspace *summary.Changes `json:"workspace,omitempty"`
	Artifacts []summary.File   `json:"artifacts,omitempty"`
	Verifier  *summary.Verdict `json:"verifier,omitempty"`
	// Output describes a trial's standard output and error, which only its batch keeps.
	Output []summary.File `json:"output,omitempty"`
	// Logs are the files with the output of a command that nobody was there to read.
	Logs []summary.File `json:"logs,omitempty"`
	// Omitted names the work that did not come back. A task with any has failed.
	Omitted []summary.Omission `json:"omitted,omitempty"`
	// KeptDisk names the sandbox's disk, if its node keeps that for the work to be recovered.
	KeptDisk string `json:"kept_disk,omitempty"`

	// AuditHead is the hash of the audit log's last line.
	AuditHead string `json:"audit_head,omitempty"`
	// AuditLoss is what the audit log lacks. Without it the log is complete.
	AuditLoss Losses `json:"audit_loss,omitempty"`
	// SealedLate says that the supervisor died, so that whoever found it dead ended
	// and sealed the log as it then was.
	SealedLate bool `json:"sealed_late,omitempty"`
}

// A Snapshot identifies what a sandbox started from.
type Snapshot struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Digest string `json:"digest"`
	// Memory says that a machine was restored, and not started afresh on the files.
	Memory bool `json:"memory,omitempty"`
}

// Note adds a remark to the result's message.
func (r *Result) Note(remark string) {
	if r.Message != "" {
		r.Message += "; "
	}
	r.Message += printable.String(remark)
}

// Omit notes that a part of the task's work did not come back, and why.
func (r *Result) Omit(what, reason string) { r.omit(what, reason, "") }

// OmitAfter is like [Result.Omit], for an error that may be that of the host's disk.
func (r *Result) OmitAfter(what string, err error) {
	errno, _ := errors.AsType[syscall.Errno](err)
	if !slices.Contains([]syscall.Errno{syscall.ENOSPC, syscall.EDQUOT, syscall.EIO, syscall.EROFS}, errno) {
		errno = 0
	}
	r.omit(what, err.Error(), unix.ErrnoName(errno))
}

func (r *Result) omit(what, reason, errno string) {
	if len(r.Omitted) < summary.MaxListed {
		r.Omitted = append(r.Omitted, summary.Omission{What: printable.String(what), Reason: printable.String(reason), Errno: errno})
	}
}

// DiskErrno returns the first omission's Errno that is set, if any is.
func (r Result) DiskErrno() string {
	for _, o := range r.Omitted {
		if o.Errno != "" {
			return o.Errno
		}
	}
	return ""
}

// Create makes dir an empty record. It never overwrites one.
func Create(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return fmt.Errorf("create the record: %w", err)
	}
	taken := fmt.Errorf("%s already holds a record; choose another directory", dir)
	if _, err := os.Lstat(filepath.Join(dir, ResultFile)); err == nil {
		return taken
	}
	log, err := os.OpenFile(filepath.Join(dir, AuditFile), os.O_CREATE|os.O_EXCL, 0o600)
	if os.IsExist(err) {
		return taken
	} else if err != nil {
		return fmt.Errorf("create the record: %w", err)
	}
	return log.Close()
}

// WriteResult stores r in dir, whole or not at all, and without what looks like a secret.
func WriteResult(dir string, r Result) error {
	data, err := r.encode(nil)
	if err != nil {
		return err
	}
	return storeResult(dir, data)
}

func (r Result) encode(key *Key) ([]byte, error) {
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(r.redacted(key))
	return data.Bytes(), err
}

func storeResult(dir string, data []byte) error {
	return atomicfile.WriteFile(filepath.Join(dir, ResultFile), data, 0o600)
}

// ReadResult returns the result in the record at dir. The error is
// fs.ErrNotExist while there is none.
func ReadResult(dir string) (Result, error) {
	data, err := readFile(Dir(dir), ResultFile)
	if err != nil {
		return Result{}, err
	}
	r, err := decodeResult(data)
	if err != nil {
		return Result{}, fmt.Errorf("%s: %w", dir, err)
	}
	return r, nil
}

func decodeResult(data []byte) (Result, error) {
	var r Result
	if err := versioned.Decode(data, Version, &r); err != nil {
		return Result{}, fmt.Errorf("read %s: %w", ResultFile, err)
	}
	return r, nil
}
