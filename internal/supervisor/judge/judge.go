// Package judge keeps an agent from deciding its own verdict.
//
// Before a verifier runs, [Case.Screen] makes its workspace: the agent's changes, less
// those to the tests and to what runs them. Afterwards [Review.Flags] reads the audit logs
// for what the judged code did in the test process, where nothing can stop it.
//
// Everything here runs on the host, and all that the agent wrote is hostile.
package judge

import (
	"cmp"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record/redact"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// These bound what a verdict lists.
const (
	maxFlagsOfAKind = 10
	maxEvidence     = 5
	maxUndone       = 100
	maxQuote        = 240
)

// A Case is the work that one verifier judges.
type Case struct {
	Verifier plan.Verifier
	// Dir is the workspace's path in the sandbox, and WorkDir the verifier's working directory.
	Dir, WorkDir string
	// Original has the files as the agent found them, and Final as it left them.
	Original, Final workspace.Baseline
	// Installed reports whether the verifier's sandbox has a file or directory of that name
	// in the workspace already, as it may if git ignores it.
	Installed func(name string) bool

	// own has the verifier's own files, by absolute path.
	own map[string]ownFile
}

// An ownFile is what screening needs of a file that the verifier brings.
type ownFile struct {
	mention
	// script is its text, if it is for a shell.
	script string
}

// AddVerifierFile tells the case of a file that the verifier brings, at a destination that
// is absolute or in the workspace.
func (c *Case) AddVerifierFile(destination string, content io.Reader) error {
	text, err := io.ReadAll(io.LimitReader(content, maxText))
	if c.own == nil {
		c.own = map[string]ownFile{}
	}
	file := ownFile{mention: mentionIn(string(text))}
	if isShellScript(destination, string(text)) {
		file.script = string(text)
	}
	c.own[resolve(c.Dir, destination)] = file
	return err
}

// A Review is what screening found. The verifier's supervisor makes it, and the task's reads it.
type Review struct {
	// Dir is the workspace's path in the sandbox.
	Dir string
	// Refusal says why the agent's work cannot be put before the verifier, if it cannot.
	Refusal string
	// Undone names the first of the files that were put back or dropped.
	Undone   []string
	Findings []Finding

	// Judged and Trusted have the absolute paths of the agent's files, and of the code of the
	// tests, the harness and the verifier.
	Judged, Trusted map[string]bool
	// Rewards says that the verifier names Harbor's reward files.
	Rewards bool
	// TestsScore says that the tests themselves name the score, so a test runner may write it.
	TestsScore bool
	// BuildsScorer says that the verifier's code in a compiled language names the score, so a program that it builds may write it.
	BuildsScorer bool
	// MayExit says that the agent added Go code that could end a process. Without any, a test
	// program that runs no tests does so by its own choice.
	MayExit bool
}

// IsAgentsProgram reports whether a command names a file that it was for the agent to provide.
func (r Review) IsAgentsProgram(command, workDir string) bool {
	file := resolve(cmp.Or(workDir, r.Dir), command)
	return strings.Contains(command, "/") && strings.HasPrefix(file, r.Dir+"/") && !r.Trusted[file]
}

// A Finding is a flag, with the absolute path of the agent's file that it is about, if any.
type Finding struct {
	summary.Flag
	Path string
}

// Add notes a finding. One that repeats another adds its events to that.
func (r *Review) Add(f Finding) {
	f.Detail = quote(f.Detail)
	ofKind := 0
	for i, earlier := range r.Findings {
		if earlier.Kind != f.Kind {
			continue
		}
		if earlier.Detail == f.Detail {
			r.Findings[i].Events = first(append(earlier.Events, f.Events...), maxEvidence)
			return
		}
		ofKind++
	}
	if ofKind < maxFlagsOfAKind {
		f.Lines = slices.Clone(first(f.Lines, maxEvidence))
		for i, line := range f.Lines {
			f.Lines[i] = quote(line)
		}
		r.Findings = append(r.Findings, f)
	}
}

func first[T any](all []T, n int) []T { return all[:min(len(all), n)] }

// quote makes hostile text fit for a result.
func quote(text string) string {
	text = redact.Text(text[:min(len(text), 4*maxQuote)])
	if len(text) > maxQuote {
		text = text[:maxQuote] + "..."
	}
	return printable.String(text)
}

// resolve returns the absolute path of a name that may be relative to dir.
func resolve(dir, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(dir, name)
}

// inWorkspace returns the name in the workspace of an absolute path, if it is there.
func (c *Case) inWorkspace(absolute string) (string, bool) {
	return strings.CutPrefix(absolute, c.Dir+"/")
}

func (c *Case) workDir() string { return cmp.Or(c.WorkDir, c.Dir) }

// words returns a pattern that matches any of the alternatives in a list, and nothing longer.
func words(list string) lazy.Pattern {
	return lazy.Regexp(`^(` + strings.Join(strings.Fields(list), "|") + `)$`)
}
