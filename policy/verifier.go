package policy

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

// maxInline bounds a verifier's inline files together.
const maxInline = 16 * MiB

// VerifierSpec is a job's verifier block.
type VerifierSpec struct {
	// Command is a line for /bin/sh if there are no Args and it is more than a word.
	Command string   `hcl:"command" json:"command"`
	Args    []string `hcl:"args,optional" json:"args,omitempty"`
	// Files are on the host, each as SOURCE or SOURCE:DESTINATION.
	Files   []string `hcl:"files,optional" json:"files,omitempty"`
	Timeout string   `hcl:"timeout,optional" json:"timeout,omitempty"`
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
}

// Plan checks a verifier that comes with its files, for a task with those limits.
func (s VerifierSpec) Plan(limits Limits) (Verifier, error) {
	at := newReport()
	if len(s.Files) > 0 {
		at.field("verifier").field("files").addf("send the files' content, not their names")
	}
	return s.parse(at.field("verifier"), limits), at.err()
}

func (d decision) verifier(limits Limits) *Verifier {
	spec, at := d.req.Spec.Verifier, d.at.field("verifier")
	if spec == nil {
		return nil
	}
	v := spec.parse(at, limits)
	for at, entry := range each(at.field("files"), spec.Files) {
		file := ParseVerifierFile(entry)
		file.Source = d.source(at, file.Source)
		checkVerifierPath(at, file.Destination)
		if top, _, _ := strings.Cut(file.Source, "/"); top == "local" && !d.req.Operator {
			at.addf(`%s is copied to /local, where the agent would see it: put it elsewhere in the task's directory, such as "tests"`, quote(file.Source))
		}
		for _, input := range d.req.Spec.Inputs {
			if from := path.Clean(input.Source); contains(from, file.Source) || contains(file.Source, from) {
				at.addf("%s overlaps the input %s, where the agent would see it", quote(file.Source), quote(from))
			}
		}
		v.Files = append(v.Files, file)
	}
	return &v
}

// ParseVerifierFile reads SOURCE[:DESTINATION]. With no destination a relative source
// keeps its path in the workspace, and any other its last name.
func ParseVerifierFile(entry string) Input {
	source, destination, _ := strings.Cut(entry, ":")
	usual := path.Clean(source)
	if path.IsAbs(usual) || contains("..", usual) {
		usual = path.Base(usual)
	}
	return Input{Source: source, Destination: path.Clean(cmp.Or(destination, usual))}
}

func (s VerifierSpec) parse(at report, limits Limits) Verifier {
	v := Verifier{Command: append([]string{s.Command}, s.Args...), Inline: s.Inline}
	if strings.TrimSpace(s.Command) == "" {
		at.field("command").addf("a verifier needs a command")
	} else if len(s.Args) == 0 && strings.ContainsAny(s.Command, " \t\n;|&<>$") {
		v.Command = []string{"/bin/sh", "-c", s.Command}
	}
	at.field("command").add(checkText(s.Command))
	checkArgs(at.field("args"), s.Args)

	v.Timeout = cmp.Or(timeoutLimit.parse(at, s.Timeout, ParseDuration), limits.Timeout)
	if v.Timeout > limits.Timeout {
		at.field("timeout").addf("%s is more than the task's own timeout of %s", formatDuration(v.Timeout), formatDuration(limits.Timeout))
	}
	var total Size
	for _, name := range slices.Sorted(maps.Keys(s.Inline)) {
		checkVerifierPath(at.field("files"), name)
		total += Size(len(s.Inline[name]))
	}
	if total > maxInline {
		at.field("files").addf("they take %s, more than the limit of %s", total, maxInline)
	}
	return v
}

func checkVerifierPath(at report, name string) {
	if path.IsAbs(name) {
		parseDirectory(at, name)
	} else if name == "" || contains("..", path.Clean(name)) || printable(name) != name {
		at.addf("%s is no place for a verifier's file: write a path that is absolute or in the workspace", quote(name))
	}
}

// ForVerifier returns the plan of the sandbox in which v judges p's task. It has the
// task's image, user, inputs and limits, no credentials, and nothing that the task wrote.
func (p Plan) ForVerifier(v Verifier) Plan {
	p.Entrypoint, p.Command, p.Limits.Timeout = []string{""}, v.Command, v.Timeout
	p.Env = p.OwnEnv()
	p.Egress.Allow = slices.DeleteFunc(slices.Clone(p.Egress.Allow), func(g Grant) bool {
		return g.From == fromWorkspace || strings.HasPrefix(g.From, "credential ")
	})
	p.Credentials, p.VaultRole, p.Artifacts, p.Verifier = nil, "", nil, &v
	p.Storage.Volumes, p.Storage.Setup, p.Idle = nil, nil, Idle{}
	p.Volumes = slices.DeleteFunc(slices.Clone(p.Volumes), func(v Volume) bool { return v.Writable })
	return p
}
