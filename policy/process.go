package policy

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// maxText is the longest string that Linux passes to a new program.
	maxText = 128*KiB - 1
	// maxProcessText bounds the command line and the environment together.
	maxProcessText = 512 * KiB
)

// process fills in what the sandbox runs, and as whom.
func (p *Plan) process(at report, req Request) {
	spec := req.Spec
	spec.checkProcess(at)
	p.Entrypoint = slices.Clone(spec.Entrypoint)
	if spec.Command != "" {
		p.Command = []string{spec.Command}
	}
	p.Command = append(p.Command, spec.Args...)
	if spec.WorkDir != "" {
		p.WorkDir = path.Clean(spec.WorkDir)
	}
	p.User = req.User
	at.field("user").add(checkText(req.User))

	var total int
	for _, arg := range slices.Concat(p.Entrypoint, p.Command) {
		total += len(arg) + 1
	}
	for _, name := range slices.Sorted(maps.Keys(req.Env)) {
		variable := name + "=" + req.Env[name]
		total += len(variable) + 1
		if at.field("env").add(checkEnvName(name)) {
			continue
		}
		if err := checkText(variable); err != nil {
			at.field("env").addf("%s: %v", quote(name), err)
		}
		p.setEnv(name, req.Env[name])
	}
	if Size(total) > maxProcessText {
		at.field("args").addf("with the environment they take %s, more than the limit of %s: pass large input in a file", Size(total), maxProcessText)
	}
}

func (p *Plan) setEnv(name, value string) {
	if p.Env == nil {
		p.Env = map[string]string{}
	}
	p.Env[name] = value
}

func (s Spec) checkProcess(at report) {
	at.field("command").add(checkText(s.Command))
	checkArgs(at.field("entrypoint"), s.Entrypoint)
	checkArgs(at.field("args"), s.Args)
	if dir := at.field("work_dir"); !dir.add(checkText(s.WorkDir)) && s.WorkDir != "" && !path.IsAbs(s.WorkDir) {
		dir.addf("%s is relative: write an absolute path in the sandbox, such as %s", quote(s.WorkDir), quote(path.Join("/", s.WorkDir)))
	}
}

func checkArgs(at report, args []string) {
	for i, arg := range args {
		if err := checkText(arg); err != nil {
			at.addf("entry %d: %v", i+1, err)
		}
	}
}

// checkText refuses what would not reach the workload intact. It never quotes
// the text, which may be a secret.
func checkText(s string) error {
	switch {
	case Size(len(s)) > maxText:
		return fmt.Errorf("it is longer than the limit of %s: pass large input in a file", maxText+1)
	case strings.ContainsRune(s, 0):
		return errors.New("it has a NUL byte, which no program can receive")
	case !utf8.ValidString(s):
		return errors.New("it is not valid UTF-8: pass binary data in a file, or encode it")
	}
	return nil
}

// checkEnvName is looser than a shell, since Nomad itself sets names with dots and dashes.
func checkEnvName(name string) error {
	bad := strings.IndexFunc(name, func(r rune) bool {
		return r == '=' || r == ' ' || r == utf8.RuneError || !unicode.IsPrint(r)
	})
	switch {
	case name == "":
		return errors.New("a variable has an empty name")
	case bad >= 0: // what follows may be a value
		return fmt.Errorf("the name that starts %s has a space, an = or an unprintable character", quote(name[:bad+1]))
	}
	return nil
}
