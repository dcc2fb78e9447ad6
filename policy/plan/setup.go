package plan

import (
	"maps"
	"slices"
	"strings"
)

// OwnEnv returns the variables that the job chose: not the placeholders of its
// credentials, nor those by which Nomad describes one allocation.
func (p Plan) OwnEnv() map[string]string {
	env := map[string]string{}
	for name, value := range p.Env {
		if !strings.HasPrefix(name, "NOMAD_") {
			env[name] = value
		}
	}
	for _, c := range p.Credentials {
		for _, name := range c.Variables() {
			delete(env, name)
		}
	}
	return env
}

// ForSetup returns the plan of the sandbox that runs the set-up command. It leaves out
// what is particular to one task, so that tasks with the same set-up can share its result.
func (p Plan) ForSetup() Plan {
	p.Entrypoint, p.Command = []string{""}, p.Storage.Setup
	p.Storage.Setup, p.Storage.Volumes, p.Verifier, p.Artifacts = nil, nil, nil, nil
	p.Volumes = slices.DeleteFunc(slices.Clone(p.Volumes), func(v Volume) bool { return v.Writable })
	p.Idle, p.Env = Idle{}, maps.Clone(p.Env)
	maps.DeleteFunc(p.Env, func(name, _ string) bool {
		return strings.HasPrefix(name, "NOMAD_") && name != "NOMAD_TASK_DIR" && name != "NOMAD_ALLOC_DIR"
	})
	return p
}
