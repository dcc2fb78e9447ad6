package trial

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// The files that a trial has beside its record.
const (
	StdoutFile = "stdout.log"
	StderrFile = "stderr.log"
)

// A Cause says why a trial has no record, and so what to do about it.
type Cause string

// The causes.
const (
	Refused Cause = "refused" // it would be the same again
	Fault   Cause = "fault"   // another try may work
	Busy    Cause = "busy"    // nothing was tried, for lack of room
)

// An Error is why a trial has no record, though its worker is well.
type Error struct {
	Cause   Cause  `json:"cause"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Because returns err as an [*Error].
func Because(cause Cause, err error) *Error { return &Error{cause, err.Error()} }

// NewID returns an ID for a trial's sandbox.
func NewID() string { return "trial-" + strings.ToLower(rand.Text()[:12]) }

// Run runs the trial in the sandbox that config describes, but for its image, and
// removes all of that but the record, which is whole if there is no error. The command's
// output goes to files in outputDir. The sandbox ends with ctx, and with this process.
func (t Trial) Run(ctx context.Context, host sandbox.Host, config sandbox.Config, outputDir string) *Error {
	stdout, err := createLog(outputDir, StdoutFile)
	if err != nil {
		return Because(Fault, err)
	}
	defer stdout.Close()
	stderr, err := createLog(outputDir, StderrFile)
	if err != nil {
		return Because(Fault, err)
	}
	defer stderr.Close()

	config.Labels, config.Detach = merged(t.labels(), config.Labels), false
	// A set-up sees only what all trials share, so that one run of it serves them all.
	env := merged(config.Plan.Env, t.env())
	config.Plan.Env = merged(config.Plan.Env, nil)
	for name := range t.Task.Env {
		if delete(config.Plan.Env, name); t.Env[name] != "" {
			config.Plan.Env[name] = t.Env[name]
		}
	}
	release, err := node.Prepare(ctx, host, &config, node.Options{SetupOutput: stderr})
	if mayPass(err) {
		return Because(Fault, err)
	} else if err != nil {
		return Because(Refused, withLastWords(err, stderr))
	}
	defer release()
	if err := stderr.Truncate(0); err != nil { // a set-up's output is no part of the trial's
		return Because(Fault, err)
	}
	config.Plan.Env, config.Files = env, t.Task.Files

	box, err := host.Start(ctx, config, sandbox.Stdio{Stdout: stdout, Stderr: stderr})
	if _, recorded := errors.AsType[*sandbox.StartError](err); recorded && ctx.Err() == nil {
		return nil
	} else if err == nil {
		_, err = box.Wait(ctx)
		err = errors.Join(err, box.Destroy(context.WithoutCancel(ctx)))
	}
	if err != nil {
		return Because(Fault, err)
	}
	return nil
}

// mayPass reports whether an error in preparing a sandbox is the infrastructure's.
func mayPass(err error) bool {
	if setup, ok := errors.AsType[*node.SetupError](err); ok {
		return IsFault(setup.Result)
	}
	return image.Unavailable(err) || errors.Is(err, syscall.ENOSPC)
}

// IsFault reports whether a sandbox ended for a reason that says nothing of its command.
func IsFault(r record.Result) bool {
	return r.Outcome == record.Lost || r.Outcome == record.StartFailed && r.ExitCode == record.ExitFailure
}

func createLog(dir, name string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
}

// withLastWords adds to an error the end of some output, if there is any.
func withLastWords(err error, output *os.File) error {
	last := make([]byte, 300)
	size, _ := output.Seek(0, io.SeekEnd)
	if n, _ := output.ReadAt(last, max(0, size-int64(len(last)))); n > 0 {
		return fmt.Errorf("%w; its output ends with %q", err, last[:n])
	}
	return err
}
