// Package record writes and reads what a sandbox leaves behind: result.json,
// which says how it ended, and audit.jsonl, a hash chain of what it did.
package record

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/printable"
	"github.com/paddock-sandbox/paddock/policy"
)

// Version is the format of the records that this build writes.
const Version = 1

// The files of a record.
const (
	ResultFile = "result.json"
	AuditFile  = "audit.jsonl"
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
	// Message explains any outcome but Exited, and names a limit that the
	// workload ran into on its way to Exited.
	Message string `json:"message,omitempty"`

	Labels      map[string]string `json:"labels,omitempty"`
	Plan        policy.Plan       `json:"plan"`
	ImageDigest string            `json:"image_digest,omitempty"`
	// Machine names the isolation and its version.
	Machine string `json:"machine,omitempty"`

	CreatedAt time.Time `json:"created_at"`
	StartedAt time.Time `json:"started_at,omitzero"` // of the command; the timeout runs from here
	EndedAt   time.Time `json:"ended_at"`
	Usage     Usage     `json:"usage"`

	// AuditHead is the hash of the audit log's last line.
	AuditHead string `json:"audit_head,omitempty"`
}

// Note adds a remark to the result's message.
func (r *Result) Note(remark string) {
	if r.Message != "" {
		r.Message += "; "
	}
	r.Message += printable.String(remark)
}

// Usage is what a sandbox has consumed, as the host measures it: the workload
// with its gateway and VMM.
type Usage struct {
	CPU          time.Duration `json:"cpu_ns"`
	UserCPU      time.Duration `json:"user_cpu_ns"`
	SystemCPU    time.Duration `json:"system_cpu_ns"`
	ThrottledCPU time.Duration `json:"throttled_ns"`
	Memory       uint64        `json:"memory_bytes,omitempty"`
	PeakMemory   uint64        `json:"peak_memory_bytes"`
	Output       int64         `json:"output_bytes"`
}

// Create makes dir an empty record. It never overwrites one.
func Create(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return fmt.Errorf("create the record: %w", err)
	}
	_, err := os.Lstat(filepath.Join(dir, ResultFile))
	if info, logErr := os.Lstat(filepath.Join(dir, AuditFile)); err == nil || logErr == nil && info.Size() > 0 {
		return fmt.Errorf("%s already holds a record; choose another directory", dir)
	}
	return nil
}

// WriteResult stores r in the record at dir, whole or not at all.
func WriteResult(dir string, r Result) error {
	return atomicfile.WriteJSON(filepath.Join(dir, ResultFile), r)
}

// ReadResult returns the result in the record at dir. The error is
// fs.ErrNotExist while there is none.
func ReadResult(dir string) (Result, error) {
	path := filepath.Join(dir, ResultFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return Result{}, err
	}
	var r Result
	if err := json.Unmarshal(data, &r); err != nil {
		return Result{}, fmt.Errorf("read %s: %w", path, err)
	}
	if r.Version < 1 || r.Version > Version {
		return Result{}, fmt.Errorf("%s has format version %d; this Paddock reads up to %d", path, r.Version, Version)
	}
	return r, nil
}
