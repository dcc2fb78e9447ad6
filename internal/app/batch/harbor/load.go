package harbor

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/sys/bom"
)

// A loader reads one task, and collects all that is wrong with it.
type loader struct {
	*Options
	dir      string
	config   config
	named    map[string]bool // the batch's variables that the task has named
	problems []string
}

func (l *loader) refuse(what, format string, args ...any) {
	const maxProblems = 10
	problem := what + ": " + fmt.Sprintf(format, args...)
	if len(l.problems) < maxProblems && !slices.Contains(l.problems, problem) {
		l.problems = append(l.problems, problem)
	}
}

// load reads the task in dir. The error names each setting that cannot be honoured.
func (o *Options) load(dir string) (*task, error) {
	l := &loader{Options: o, dir: dir, named: map[string]bool{}}
	text, err := readText(dir, configFile)
	if err == nil {
		err = decodeTOML([]byte(text), &l.config)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", configFile, err)
	}
	c := l.config
	t := &task{dir: dir, labels: map[string]string{}, finalReward: c.Strategy == "final", otherEnv: map[string]string{}}
	for _, name := range []string{"category", "difficulty"} {
		if value, ok := c.Metadata[name].(string); ok && value != "" {
			t.labels[name] = fmt.Sprintf("%.100s", value)
		}
	}
	if !slices.Contains([]string{"", "mean", "final"}, c.Strategy) {
		l.refuse("multi_step_reward_strategy", `write "mean" or "final"`)
	}
	t.environment = l.environment("environment", c.Environment, "environment", c.Environment.Image)
	if o.Agent.Oracle {
		t.solutionEnv = l.variables("solution.env", c.Solution.Env)
	} else {
		l.noteNames(c.Solution.Env)
	}
	if o.Agent.isReal() && l.has("trajectory.json") {
		l.refuse("trajectory.json", "an agent cannot be given an earlier conversation")
	}

	if len(c.Steps) > maxSteps {
		return nil, fmt.Errorf("steps: there are more than the limit of %d", maxSteps)
	}
	if len(c.Steps) == 0 {
		t.steps = []step{l.step("", ".", stepConfig{}, t.environment)}
	}
	for i, s := range c.Steps {
		at := fmt.Sprintf("steps[%d].", i)
		isTaken := slices.ContainsFunc(c.Steps[:i], func(earlier stepConfig) bool { return strings.EqualFold(earlier.Name, s.Name) })
		if isTaken || !fs.ValidPath(s.Name) || s.Name == "." || strings.Contains(s.Name, "/") {
			l.refuse(at+"name", "%.100q does not name a directory of its own under steps/", s.Name)
			continue
		}
		t.steps = append(t.steps, l.step(at, path.Join("steps", s.Name), s, t.environment))
	}
	for name, value := range o.Request.Env {
		if !l.named[name] {
			t.otherEnv[name] = value
		}
	}
	if l.problems != nil {
		return nil, errors.New(strings.Join(l.problems, "; "))
	}
	return t, nil
}

// readText reads a file of a task, with its line endings as Harbor reads them. No link may lead out of dir.
func readText(dir, name string) (string, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return "", err
	}
	defer root.Close()
	info, err := root.Stat(name)
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular() || info.Size() > int64(maxText):
		return "", fmt.Errorf("it is not a file of at most %s", maxText)
	}
	file, err := root.Open(name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(bom.NewReader(file))
	if err == nil && (!utf8.Valid(text) || slices.Contains(text, 0)) {
		err = errors.New("it is not valid UTF-8: save the file as UTF-8")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), err
}

// has reports whether the task has a file or a directory. It refuses a directory that is a link, which
// could give the agent the tests or the files of this machine.
func (l *loader) has(name string) bool {
	info, err := os.Stat(filepath.Join(l.dir, name))
	if err != nil {
		return false
	}
	resolved, _ := filepath.EvalSymlinks(filepath.Join(l.dir, name)) // which then differs
	if info.IsDir() && resolved != filepath.Join(l.dir, name) {
		l.refuse(name, "it is reached through a link: copy it into the task")
	}
	return true
}

var template = regexp.MustCompile(`^\$\{([^}:]+)(:-.*)?\}$`)

func (l *loader) noteNames(env map[string]string) {
	for _, value := range env {
		if m := template.FindStringSubmatch(value); m != nil {
			l.named[m[1]] = true
		}
	}
}

// variables fills in values such as ${NAME:-default} from the batch's variables. A task may be
// hostile, so it never reads those of this process.
func (l *loader) variables(setting string, env map[string]string) map[string]string {
	l.noteNames(env)
	filled := build.Merged(env)
	for name, value := range env {
		m := template.FindStringSubmatch(value)
		if m == nil {
			continue
		}
		given, isGiven := l.Request.Env[m[1]]
		switch {
		case isGiven:
			filled[name] = given
		case m[2] != "":
			filled[name] = strings.TrimPrefix(m[2], ":-")
		default:
			l.refuse(setting, "it needs a variable of yours: add --env %.100q", m[1])
		}
	}
	return filled
}
