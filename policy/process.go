package policy

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxProcessText bounds the command line and the environment together.
const maxProcessText = 512 * plan.KiB

// setProcess fills in what the sandbox runs, and as whom.
func setProcess(p *plan.Plan, at location, req Request) {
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
	at.field("user").report(plan.CheckText(req.User))

	var total int
	for _, arg := range slices.Concat(p.Entrypoint, p.Command) {
		total += len(arg) + 1
	}
	for _, name := range names(req.Env) {
		variable := name + "=" + req.Env[name]
		total += len(variable) + 1
		if err := checkEnvName(name); err != nil {
			at.field("env").report(err)
			continue
		}
		if err := plan.CheckText(variable); err != nil {
			at.field("env").reportf("%s: %v", message.Quote(name), err)
		}
		setEnv(p, name, req.Env[name])
	}
	if plan.Size(total) > maxProcessText {
		at.field("args").reportf("with the environment they take %s, more than the limit of %s: pass large input in a file", plan.Size(total), maxProcessText)
	}
}

func setEnv(p *plan.Plan, name, value string) {
	if p.Env == nil {
		p.Env = map[string]string{}
	}
	p.Env[name] = value
}

func (s Spec) checkProcess(at location) {
	at.field("command").report(plan.CheckText(s.Command))
	checkArgs(at.field("entrypoint"), s.Entrypoint)
	checkArgs(at.field("args"), s.Args)
	if err := plan.CheckText(s.WorkDir); err != nil {
		at.field("work_dir").report(err)
	} else if s.WorkDir != "" && !path.IsAbs(s.WorkDir) {
		at.field("work_dir").reportf("%s is relative: write an absolute path in the sandbox, such as %s", message.Quote(s.WorkDir), message.Quote(path.Join("/", s.WorkDir)))
	}
}

func checkArgs(at location, args []string) {
	for i, arg := range args {
		if err := plan.CheckText(arg); err != nil {
			at.reportf("entry %d: %v", i+1, err)
		}
	}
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
		return fmt.Errorf("the name that starts %s has a space, an = or an unprintable character", message.Quote(name[:bad+1]))
	}
	return nil
}

// CheckEnv refuses variables that would not reach a workload intact.
func CheckEnv(env map[string]string) error {
	at := newRootLocation()
	setProcess(new(plan.Plan), at, Request{Env: env})
	return at.err()
}
