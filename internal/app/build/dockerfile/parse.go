package dockerfile

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The limits of a Dockerfile.
const (
	maxSize         = plan.MiB
	maxInstructions = 1000
	// maxExpansion bounds a word with its variables filled in, since each line can double one.
	maxExpansion = 128 * plan.KiB
)

// An Error is the fault of one instruction, or its failure.
type Error struct {
	File        string
	Line        int
	Instruction string // the start of its text
	Err         error
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s:%d: %s: %v", e.File, e.Line, e.Instruction, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// A file is a Dockerfile that has been parsed, and asks for nothing that is not supported.
type file struct {
	name   string
	lex    *shell.Lex
	args   []instruction // those before the first FROM
	stages []*stage
}

// A stage is a FROM, with the instructions that follow it.
type stage struct {
	from instruction
	*instructions.Stage
	body []instruction
}

// An instruction is one of BuildKit's commands, or its Stage.
type instruction struct {
	parsed any
	line   int
	text   string
}

func (f *file) errorAt(i instruction, err error) error {
	if _, placed := errors.AsType[*Error](err); placed || err == nil {
		return err
	}
	return &Error{f.name, i.line, i.text, err}
}

var standardSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(docker\.io/)?docker/dockerfile(-upstream)?([:@]|$)`)
})

func parse(name string, text []byte) (*file, error) {
	text = bom.Decode(text)
	f := &file{name: name}
	if syntax, _, at, found := parser.DetectSyntax(text); found && !standardSyntax().MatchString(syntax) {
		return nil, &Error{name, firstLine(at), "syntax", fmt.Errorf("the frontend %.200q is not supported: only docker/dockerfile is", syntax)}
	}
	tree, err := parser.Parse(bytes.NewReader(text))
	if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 {
		return nil, fmt.Errorf("%s:%d: %.500w", name, firstLine(located.Locations[0]), err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %.500w", name, err)
	}
	if len(tree.AST.Children) > maxInstructions {
		return nil, fmt.Errorf("%s has more than the limit of %d instructions", name, maxInstructions)
	}
	f.lex = shell.NewLex(tree.EscapeToken)
	for _, node := range tree.AST.Children {
		i, err := parseInstruction(node)
		if err == nil {
			err = f.add(i)
		}
		if err != nil {
			return nil, f.errorAt(i, err)
		}
	}
	if len(f.stages) == 0 {
		return nil, fmt.Errorf("%s has no FROM", name)
	}
	return f, nil
}

func firstLine(at []parser.Range) int {
	if len(at) == 0 {
		return 1
	}
	return max(at[0].Start.Line, 1)
}

func parseInstruction(node *parser.Node) (instruction, error) {
	i := instruction{line: node.StartLine, text: printable.String(fmt.Sprintf("%.100s", strings.Join(strings.Fields(node.Original), " ")))}
	var err error
	i.parsed, err = instructions.ParseInstruction(node)
	if err != nil {
		return i, fmt.Errorf("%.500w", err)
	}
	return i, checkSupported(i.parsed)
}

func (f *file) add(i instruction) error {
	from, isFrom := i.parsed.(*instructions.Stage)
	_, isArg := i.parsed.(*instructions.ArgCommand)
	switch {
	case isFrom && from.Name != "" && f.stageNamed(from.Name, len(f.stages)) != nil:
		return fmt.Errorf("there is already a stage named %s", from.Name)
	case isFrom:
		f.stages = append(f.stages, &stage{from: i, Stage: from})
	case len(f.stages) > 0:
		last := f.stages[len(f.stages)-1]
		last.body = append(last.body, i)
	case isArg:
		f.args = append(f.args, i)
	default:
		return errors.New("only ARG can come before the first FROM")
	}
	return nil
}

// stageNamed returns the stage of a name among the first so many, or nil.
func (f *file) stageNamed(name string, among int) *stage {
	if i := slices.IndexFunc(f.stages[:among], func(s *stage) bool { return s.Name != "" && strings.EqualFold(s.Name, name) }); i >= 0 {
		return f.stages[i]
	}
	return nil
}

// checkSupported refuses what cannot be built as Docker would build it.
func checkSupported(parsed any) error {
	switch c := parsed.(type) {
	case *instructions.RunCommand:
		if instructions.GetSecurity(c) != instructions.SecuritySandbox {
			return errors.New("--security is not supported: build with --privileged, where the policy permits that")
		}
		if instructions.GetNetwork(c) == instructions.NetworkHost {
			return errors.New("--network=host is not supported: a step reaches only the hosts that the build allows")
		}
		if slices.Contains(c.FlagsUsed, "device") {
			return errors.New("--device is not supported")
		}
		// Until they are expanded, all mounts have the default type. The build expands them again.
		if err := c.Expand(func(word string) (string, error) { return word, nil }); err == nil {
			return checkMounts(c)
		}
	case *instructions.AddCommand:
		if c.Checksum != "" || c.KeepGitDir != nil {
			return errRemote
		}
		return checkSources(c.SourcePaths)
	case *instructions.CopyCommand:
		if c.Parents && strings.Contains(strings.Join(c.SourcePaths, " "), "**") {
			return errors.New("** is not supported with --parents: write a pattern for each depth")
		}
		return checkSources(c.SourcePaths)
	}
	return nil
}

func checkMounts(c *instructions.RunCommand) error {
	for _, m := range instructions.GetMounts(c) {
		switch {
		case m.Type == instructions.MountTypeSecret || m.Type == instructions.MountTypeSSH:
			return fmt.Errorf("--mount=type=%s is not supported, since no secret enters a sandbox: build with --credential", m.Type)
		case strings.ContainsAny(m.Source, "*?[") && !strings.Contains(m.Source, "$"):
			return errors.New("the source of a mount takes no wildcard")
		case m.Type == instructions.MountTypeCache && (m.From != "" || m.ReadOnly):
			return errors.New("--mount=type=cache is not supported with from or readonly")
		}
	}
	return nil
}

var (
	errRemote    = errors.New("a URL or a git repository is not supported as a source: fetch it with RUN, which the policy governs")
	remoteSyntax = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([a-z+]+://|[\w.-]+@[\w.-]+:)`) })
)

func checkSources(sources []string) error {
	if slices.ContainsFunc(sources, remoteSyntax().MatchString) {
		return errRemote
	}
	return nil
}
