package plan

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/pathrule"
)

// maxInline bounds a verifier's inline files together.
const maxInline = 16 * MiB

// VerifierSpec is a job's verifier block. A caller can also send one to a running sandbox.
type VerifierSpec struct {
	// Command is a line for /bin/sh if there are no Args and it is more than a word.
	Command string   `hcl:"command" json:"command"`
	Args    []string `hcl:"args,optional" json:"args,omitempty"`
	// Files are on the host, each as SOURCE or SOURCE:DESTINATION.
	Files   []string `hcl:"files,optional" json:"files,omitempty"`
	Timeout string   `hcl:"timeout,optional" json:"timeout,omitempty"`
	// Allow lists the hosts that the verifier may reach. It has none of the task's.
	Allow []string `hcl:"allow,optional" json:"allow,omitempty"`
	// MayChange has globs for the tests and harness files that the agent is meant to change.
	// Protect has globs for more files to treat as such.
	MayChange []string `hcl:"may_change,optional" json:"may_change,omitempty"`
	Protect   []string `hcl:"protect,optional" json:"protect,omitempty"`
	// Grader is a line for /bin/sh that decides the verdict from the command's output, in a
	// sandbox that has none of the agent's changes.
	Grader string `hcl:"grader,optional" json:"grader,omitempty"`
	// Inline maps more destinations to their content. A job file cannot set it.
	Inline map[string]string `json:"inline,omitempty"`
}

// A Verifier judges a task's changes in a fresh sandbox. The destinations of its files
// are absolute, or relative to the workspace.
type Verifier struct {
	Command []string          `json:"command"`
	Files   []Input           `json:"files,omitempty"`
	Inline  map[string]string `json:"inline,omitempty"`
	Timeout time.Duration     `json:"timeout_ns"`
	// Allow and Rules take the place of the task's.
	Allow     []AllowEntry `json:"allow,omitempty"`
	Rules     []Rule       `json:"rules,omitempty"`
	MayChange []string     `json:"may_change,omitempty"`
	Protect   []string     `json:"protect,omitempty"`
	Grader    []string     `json:"grader,omitempty"`
}

// Plan checks a verifier that comes with its files, for a task with those limits.
func (s VerifierSpec) Plan(limits Limits) (Verifier, error) {
	var errs []error
	refuse := func(setting string, err error) { errs = append(errs, fmt.Errorf("verifier.%s: %w", setting, err)) }
	if len(s.Files) > 0 {
		refuse("files", errors.New("send the files' content, not their names"))
	}
	if len(s.Allow) > 0 {
		refuse("allow", errors.New("the policy judges a verifier's hosts when the sandbox starts: give the verifier then"))
	}
	v := s.Resolve(limits, refuse)
	return v, message.Join(errs)
}

// Resolve returns the verifier, without its files and hosts, for a task with those
// limits. It calls refuse with each problem and the name of the setting at fault.
func (s VerifierSpec) Resolve(limits Limits, refuse func(setting string, err error)) Verifier {
	v := Verifier{Command: append([]string{s.Command}, s.Args...), Inline: s.Inline}
	if strings.TrimSpace(s.Command) == "" {
		refuse("command", errors.New("a verifier needs a command"))
	} else if len(s.Args) == 0 && strings.ContainsAny(s.Command, " \t\n;|&<>$") {
		v.Command = []string{"/bin/sh", "-c", s.Command}
	}
	if err := CheckText(s.Command); err != nil {
		refuse("command", err)
	}
	for i, arg := range s.Args {
		if err := CheckText(arg); err != nil {
			refuse("args", fmt.Errorf("entry %d: %w", i+1, err))
		}
	}
	if strings.TrimSpace(s.Grader) != "" {
		v.Grader = []string{"/bin/sh", "-c", s.Grader}
	}
	if err := CheckText(s.Grader); err != nil {
		refuse("grader", err)
	}
	v.MayChange = workspaceGlobs(s.MayChange, func(err error) { refuse("may_change", err) })
	v.Protect = workspaceGlobs(s.Protect, func(err error) { refuse("protect", err) })
	timeout, err := s.timeout(limits)
	if err != nil {
		refuse("timeout", err)
	}
	v.Timeout = timeout

	var total Size
	for _, name := range slices.Sorted(maps.Keys(s.Inline)) {
		if err := CheckVerifierPath(name); err != nil {
			refuse("files", err)
		}
		total += Size(len(s.Inline[name]))
	}
	if total > maxInline {
		refuse("files", fmt.Errorf("they take %s, more than the limit of %s", total, maxInline))
	}
	return v
}

// workspaceGlobs returns globs for files of a workspace in their canonical form.
func workspaceGlobs(entries []string, refuse func(error)) (globs []string) {
	for _, entry := range entries {
		pattern := path.Clean(strings.TrimSpace(entry))
		if pattern == "." || path.IsAbs(pattern) || pathrule.Contains("..", pattern) || len(pattern) > 1024 || message.Printable(pattern) != pattern {
			refuse(fmt.Errorf(`%s is not a glob in the workspace: write one such as "tests/**", or "**" for every file`, message.Quote(entry)))
		} else if err := glob.Check(pattern); err != nil {
			refuse(fmt.Errorf("%s: %w", message.Quote(entry), err))
		}
		globs = append(globs, pattern)
	}
	return globs
}

// IsOpenToChange reports whether the task says that the agent may change a file of the workspace.
func (v Verifier) IsOpenToChange(name string) bool { return coversFile(v.MayChange, name) }

// IsProtected reports whether the task says that a file of the workspace is part of its harness.
func (v Verifier) IsProtected(name string) bool { return coversFile(v.Protect, name) }

// coversFile reports whether a glob matches a name, or a directory above it.
func coversFile(globs []string, name string) bool {
	return slices.ContainsFunc(globs, func(pattern string) bool { return glob.Match(pattern+"/**", name) })
}

// timeout returns the verifier's timeout, which is the task's unless it gives a shorter one.
func (s VerifierSpec) timeout(task Limits) (time.Duration, error) {
	if s.Timeout == "" {
		return task.FiniteTimeout(), nil
	}
	timeout, err := ParseDuration(s.Timeout)
	switch {
	case err != nil:
		return 0, err
	case timeout < MinTimeout:
		return 0, fmt.Errorf("%s is below the minimum of %s", FormatDuration(timeout), FormatDuration(MinTimeout))
	case timeout > MaxTimeout:
		return 0, fmt.Errorf("%s is above the maximum of %s", FormatDuration(timeout), FormatDuration(MaxTimeout))
	case timeout > task.Timeout:
		return 0, fmt.Errorf("%s is more than the task's own timeout of %s", FormatDuration(timeout), FormatDuration(task.Timeout))
	}
	return timeout, nil
}

// CheckVerifierPath refuses a destination at which a verifier's file cannot be put.
func CheckVerifierPath(name string) error {
	if path.IsAbs(name) {
		return pathrule.CheckDirectory(name)
	}
	if name == "" || pathrule.Contains("..", path.Clean(name)) || message.Printable(name) != name {
		return fmt.Errorf("%s is no place for a verifier's file: write a path that is absolute or in the workspace", message.Quote(name))
	}
	return nil
}

// ForVerifier returns the plan of the sandbox in which v judges p's task. It has the
// task's image, user, inputs and limits, none of its hosts or credentials, and nothing that it wrote.
func (p Plan) ForVerifier(v Verifier) Plan {
	p.Entrypoint, p.Command, p.Limits.Timeout = []string{""}, v.Command, v.Timeout
	p.Env, p.Limits.Output = p.OwnEnv(), p.Limits.FiniteOutput()
	p.Egress.Allow, p.Egress.Rules, p.Egress.Observe, p.Egress.OfVerifier = v.Allow, v.Rules, false, true
	p.Egress.Standby = nil
	p.Credentials, p.VaultRole, p.Artifacts, p.Verifier = nil, "", nil, &v
	p.Storage.KeptDisk = ""
	p.Storage.NamedVolumes, p.Storage.Setup, p.Idle = nil, nil, Idle{}
	// A volume that is written back may also be mounted read-only, under another name.
	mounts := p.HostVolumes
	p.HostVolumes = slices.DeleteFunc(slices.Clone(mounts), func(v Volume) bool {
		return slices.ContainsFunc(mounts, func(other Volume) bool { return other.Writable && pathrule.Overlap(other.HostPath, v.HostPath) })
	})
	return p
}
