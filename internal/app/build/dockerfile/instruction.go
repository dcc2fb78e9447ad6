package dockerfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// A state is a stage as far as it has been built. Its config shares memory with those of other
// stages, and is never changed in place.
type state struct {
	stage  *stage
	files  control.Image
	config control.ImageConfig
	env    map[string]string // the config's, with the ARGs in scope
	hasCmd bool              // the stage has a CMD of its own
}

// next returns the start of a stage that is built on this one.
func (s *state) next(stage *stage) *state {
	next := &state{stage: stage, files: s.files, config: s.config, env: maps.Clone(s.env)}
	next.config.OnBuild = nil
	return next
}

// absolute resolves a path against the working directory. One that names a directory ends in a slash.
func (s *state) absolute(name string) string {
	resolved := path.Join("/", name)
	if !path.IsAbs(name) {
		resolved = path.Join("/", s.config.WorkingDir, name)
	}
	if name == "" || strings.HasSuffix(name, "/") || path.Base(name) == "." {
		return resolved + "/"
	}
	return resolved
}

// argv returns a command line, which in the shell form is an argument of the stage's shell.
func (s *state) argv(c instructions.ShellDependantCmdLine) []string {
	if !c.PrependShell {
		return c.CmdLine
	}
	program := []string{"/bin/sh", "-c"}
	if len(s.config.Shell) > 0 {
		program = s.config.Shell
	}
	return slices.Concat(program, []string{strings.Join(c.CmdLine, " ")})
}

// variables gives the lexer a scope, and stops giving values once a word has grown too long.
type variables struct {
	values map[string]string
	given  int
	// replaces says that the word has a ${NAME//FROM/TO}, which multiplies lengths.
	replaces bool
}

func (v *variables) Keys() []string { return slices.Sorted(maps.Keys(v.values)) }

func (v *variables) Get(name string) (string, bool) {
	value, ok := v.values[name]
	if v.replaces {
		v.given *= max(1, len(value))
	} else {
		v.given += len(value)
	}
	v.given = min(v.given, int(maxExpansion)+1)
	if v.given > int(maxExpansion) {
		return "", ok
	}
	return value, ok
}

// maxSubstitutions bounds those of the form ${NAME...} in a word, which nest.
const maxSubstitutions = 1000

var replacement = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\$\{\w+//`) })

func expand(lex *shell.Lex, word string, scope map[string]string) (string, error) {
	if strings.Count(word, "${") > maxSubstitutions {
		return "", fmt.Errorf("a word has more than the limit of %d substitutions", maxSubstitutions)
	}
	values := &variables{values: scope, replaces: replacement().MatchString(word)}
	if values.replaces {
		values.given = len(word)
	}
	expanded, _, err := lex.ProcessWord(word, values)
	if values.given > int(maxExpansion) || len(expanded) > len(word)+int(maxExpansion) {
		return "", fmt.Errorf("the variables in a word are longer than the limit of %s", maxExpansion)
	}
	if err != nil {
		return "", fmt.Errorf("%.500w", err)
	}
	return expanded, nil
}

// Expand fills in the variables of a text whose quotes mean nothing, such as a here-document.
func Expand(text string, env map[string]string) (string, error) {
	lex := shell.NewLex('\\')
	lex.SkipProcessQuotes = true
	return expand(lex, text, env)
}

// parseTriggers reads the ONBUILD instructions of a base, as if they were on the line of its FROM.
func parseTriggers(triggers []string, line int) (parsed []instruction, err error) {
	if len(triggers) > maxInstructions {
		return nil, fmt.Errorf("the base has more than the limit of %d ONBUILD instructions", maxInstructions)
	}
	for _, trigger := range triggers {
		tree, err := parser.Parse(strings.NewReader(trigger))
		if err != nil || len(tree.AST.Children) != 1 {
			return nil, fmt.Errorf("the base's ONBUILD %.100q is not one instruction", trigger)
		}
		i, err := parseInstruction(tree.AST.Children[0])
		if err != nil {
			return nil, fmt.Errorf("the base's ONBUILD %s: %w", i.text, err)
		}
		i.line, i.text = line, "ONBUILD "+i.text
		parsed = append(parsed, i)
	}
	return parsed, nil
}

// apply carries out one instruction of a stage.
func (r *run) apply(ctx context.Context, s *state, i instruction) (err error) {
	if c, ok := i.parsed.(*instructions.ArgCommand); ok {
		return r.define(c, s.env)
	}
	expandWord := func(word string) (string, error) { return expand(r.lex, word, s.env) }
	if c, ok := i.parsed.(instructions.SupportsSingleWordExpansion); ok {
		err = c.Expand(expandWord)
	}
	if c, ok := i.parsed.(instructions.SupportsSingleWordExpansionRaw); ok && err == nil {
		err = c.ExpandRaw(func(text string) (string, error) { return Expand(text, s.env) })
	}
	if err != nil {
		return err
	}

	switch c := i.parsed.(type) {
	case *instructions.RunCommand:
		mounts, err := r.mountsOf(ctx, s, c, i)
		if err != nil {
			return err
		}
		r.announce(i)
		return r.runCommand(ctx, s, c, mounts)
	case *instructions.CopyCommand:
		tree, err := r.treeOf(ctx, s, c.From, i)
		if err != nil {
			return err
		}
		r.announce(i)
		return r.copyFiles(ctx, s, tree, c.SourcesAndDest, build.Copy{Owner: c.Chown, Mode: c.Chmod, Exclude: c.ExcludePatterns, Parents: c.Parents})
	case *instructions.AddCommand:
		r.announce(i)
		return r.copyFiles(ctx, s, r.context, c.SourcesAndDest, build.Copy{Owner: c.Chown, Mode: c.Chmod, Exclude: c.ExcludePatterns, Unpack: c.Unpack == nil || *c.Unpack})
	case *instructions.WorkdirCommand:
		s.config.WorkingDir = path.Clean(s.absolute(c.Path))
		if s.config.WorkingDir != "/" {
			r.announce(i)
			s.files, err = r.builder.Copy(ctx, s.files, build.Copy{Dest: s.config.WorkingDir + "/", Owner: s.config.User})
		}
		return err
	case *instructions.ExposeCommand:
		return s.expose(c.Ports, expandWord)
	}
	return s.configure(i.parsed)
}

// configure carries out an instruction that changes no file.
func (s *state) configure(parsed any) error {
	config := &s.config
	switch c := parsed.(type) {
	case *instructions.EnvCommand:
		for _, v := range c.Env {
			config.Env, s.env[v.Key] = build.WithVariable(config.Env, v.Key, v.Value), v.Value
		}
	case *instructions.LabelCommand:
		config.Labels = build.Merged(config.Labels)
		for _, label := range c.Labels {
			config.Labels[label.Key] = label.Value
		}
	case *instructions.CmdCommand:
		config.Cmd, s.hasCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		config.Entrypoint = s.argv(c.ShellDependantCmdLine)
		if !s.hasCmd { // the base's was for the base's entrypoint
			config.Cmd = nil
		}
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.MaintainerCommand:
		config.Author = c.Maintainer
	case *instructions.VolumeCommand:
		config.Volumes = slices.Concat(config.Volumes, c.Volumes)
	case *instructions.OnbuildCommand:
		config.OnBuild = slices.Concat(config.OnBuild, []string{c.Expression})
	case *instructions.HealthCheckCommand:
		h := c.Health
		config.Healthcheck = &control.Healthcheck{Test: h.Test, Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, Retries: h.Retries}
	default:
		return errors.New("this instruction is not supported here")
	}
	return nil
}

var portSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:.*:)?(\d{1,5}(?:-\d{1,5})?)(?:/(tcp|udp|sctp))?$`)
})

func (s *state) expose(words []string, expandWord instructions.SingleWordExpander) error {
	for _, word := range words {
		expanded, err := expandWord(word)
		if err != nil {
			return err
		}
		for port := range strings.FieldsSeq(strings.ToLower(expanded)) {
			m := portSyntax().FindStringSubmatch(port)
			if m == nil {
				return fmt.Errorf("%.100q is not a port: write one such as 8080 or 53/udp", port)
			}
			s.config.Ports = slices.Concat(s.config.Ports, []string{m[1] + "/" + cmp.Or(m[2], "tcp")})
		}
	}
	return nil
}

// treeOf returns the files that a --from names, or with none the context.
func (r *run) treeOf(ctx context.Context, s *state, from string, at instruction) (build.Tree, error) {
	if from == "" {
		return r.context, nil
	}
	source, err := r.sourceOf(ctx, s, from, at)
	if err != nil {
		return nil, err
	}
	return &build.Stage{Image: source.files, Title: from}, nil
}

// mountsOf returns a command's mounts, each after those that it lies in.
func (r *run) mountsOf(ctx context.Context, s *state, c *instructions.RunCommand, at instruction) (mounts []build.Mount, err error) {
	if err := checkMounts(c); err != nil {
		return nil, err
	}
	for _, m := range instructions.GetMounts(c) {
		mount := build.Mount{Target: path.Clean(s.absolute(m.Target)), UID: narrowed(m.UID), GID: narrowed(m.GID), Mode: narrowed(m.Mode)}
		switch {
		case m.Target == "" || mount.Target == "/":
			return nil, errors.New("a mount needs a target other than /")
		case m.Type == instructions.MountTypeTmpfs:
			mount.Hide, mount.Mode = true, new(uint32(0o1777))
		case m.Type == instructions.MountTypeBind:
			tree, err := r.treeOf(ctx, s, m.From, at)
			if err != nil {
				return nil, err
			}
			mount.Hide, mount.Source = true, &build.Source{Tree: tree, Pattern: m.Source}
		}
		mounts = append(mounts, mount)
	}
	slices.SortStableFunc(mounts, func(a, b build.Mount) int { return strings.Compare(a.Target, b.Target) })
	return mounts, nil
}

// narrowed takes a number that the parser has held to 32 bits.
func narrowed(n *uint64) *uint32 {
	if n == nil {
		return nil
	}
	return new(uint32(*n))
}

func (r *run) runCommand(ctx context.Context, s *state, c *instructions.RunCommand, mounts []build.Mount) (err error) {
	command := build.Command{
		Env: s.env, User: s.config.User, Dir: s.config.WorkingDir, Mounts: mounts, Offline: instructions.GetNetwork(c) == instructions.NetworkNone,
	}
	line := c.ShellDependantCmdLine
	if len(c.Files) > 0 {
		var text string
		text, command.Script = withHeredocs(strings.Join(c.CmdLine, " "), c.Files)
		line.CmdLine = []string{text}
	}
	command.Argv = s.argv(line)
	s.files, err = r.builder.Run(ctx, s.files, command)
	return err
}

// withHeredocs returns the shell's text for a line with here-documents. One that is the whole
// line is itself the text or, if it names an interpreter, a script to run.
func withHeredocs(line string, documents []instructions.ShellInlineFile) (text string, script *build.File) {
	if alone, _ := parser.ParseHeredoc(line); alone == nil {
		for _, d := range documents {
			line += "\n" + d.Data + d.Name
		}
		return line, nil
	}
	text = documents[0].Data
	if documents[0].Chomp {
		text = parser.ChompHeredocContent(text)
	}
	if strings.HasPrefix(text, "#!") {
		return build.ScriptDir + "/script", &build.File{Name: "script", Content: text, Mode: 0o755}
	}
	return text, nil
}

func (r *run) copyFiles(ctx context.Context, s *state, tree build.Tree, paths instructions.SourcesAndDest, c build.Copy) (err error) {
	if err := checkSources(paths.SourcePaths); err != nil {
		return err
	}
	c.Dest = s.absolute(paths.DestPath)
	for _, pattern := range paths.SourcePaths {
		c.Sources = append(c.Sources, build.Source{Tree: tree, Pattern: pattern})
	}
	for _, document := range paths.SourceContents {
		c.Sources = append(c.Sources, build.Source{Tree: build.File{Name: document.Path, Content: document.Data, Mode: 0o644}})
	}
	s.files, err = r.builder.Copy(ctx, s.files, c)
	return err
}
