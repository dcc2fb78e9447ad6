package harbor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func (r *run) runSteps(ctx context.Context) error {
	for i, s := range r.task.steps {
		got, err := r.runStep(ctx, s, i)
		if err != nil && s.name != "" {
			return fmt.Errorf("step %s: %w", s.name, err)
		}
		if err != nil {
			return err
		}
		r.rewards = append(r.rewards, got)
		if !got.reach(s.minReward) {
			r.verdict.CutShort = i < len(r.task.steps)-1
			r.verdict.Note("step %s is below its min_reward", s.name)
			break
		}
	}
	return nil
}

func (r *run) runStep(ctx context.Context, s step, i int) (rewards, error) {
	logs := filepath.Join(r.dir, "logs", s.name)
	if err := os.MkdirAll(logs, 0o700); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(logs)
	if err != nil {
		return nil, err
	}
	defer root.Close()

	if i > 0 {
		r.exposed = r.box
		stale := []string{agentDir}
		if r.task.steps[i-1].separate == nil {
			stale = []string{testsDir, verifierDir, agentDir}
		}
		if err := r.box.empty(ctx, stale...); err != nil {
			return nil, err
		}
	}
	if err := r.setUp(ctx, s); err != nil {
		return nil, err
	}
	if err := r.work(ctx, s); err != nil {
		return nil, err
	}
	isLast := i == len(r.task.steps)-1
	collected, err := r.collect(ctx, s, root, isLast && s.separate != nil)
	if err != nil {
		return nil, err
	}
	if s.separate != nil {
		return r.verifySeparately(ctx, s, root, collected, isLast)
	}
	if s.name != "" {
		if err := r.box.empty(ctx, testsDir, verifierDir); err != nil {
			return nil, err
		}
	}
	return r.verify(ctx, r.box, s, root)
}

func (r *run) setUp(ctx context.Context, s step) error {
	if s.workdir != "" {
		if err := r.box.upload(ctx, filepath.Join(r.task.dir, s.workdir), r.box.workdir, nil); err != nil {
			return err
		}
	}
	if s.hasSetup {
		if err := r.box.must(ctx, "setup.sh", command{script: "bash ./setup.sh", user: s.agent.user}); err != nil {
			return err
		}
	}
	return r.box.awaitHealth(ctx, s.health, s.agent.user)
}

// uploadScript copies directories of tests or of a solution over one another, and lets their script be run.
func (r *run) uploadScript(ctx context.Context, to *sandbox, script string, dirs ...string) error {
	for _, dir := range dirs {
		selected, err := selectFiles(r.task.dir, dir)
		if err != nil {
			return err
		}
		if err := to.upload(ctx, filepath.Join(r.task.dir, dir), path.Dir(script), selected); err != nil {
			return err
		}
	}
	return to.asRoot(ctx, "chmod "+script, `chmod a+rx "$1" "${1%/*}"`, script)
}

// work gives the agent its turn. As in Harbor, one that fails or runs out of time is still judged.
func (r *run) work(ctx context.Context, s step) error {
	c, err := r.agentCommand(ctx, s)
	if err != nil {
		return err
	}
	open := s.agent.network
	if open.restricted && r.Agent.isReal() { // it must still reach its model
		open.hosts = slices.Clone(open.hosts)
		for _, credential := range r.box.credentials {
			isModel := credential.Metered || slices.Contains(r.Agent.Preset.Request.Spec.Credentials, credential.Name)
			if isModel && !credential.OnlyFallback {
				open.hosts = append(open.hosts, credential.Hosts()...)
			}
		}
	}
	if err := r.box.setNetwork(ctx, open); err != nil {
		return err
	}
	if err := r.box.label(ctx, batch.LabelExposed, "true"); err != nil {
		return err
	}
	r.exposed = r.box
	r.verdict.Steps++
	r.verdict.NeedsModel = r.Agent.Preset.Headless != nil
	e, err := r.box.run(ctx, c)
	if err != nil {
		return err
	}
	r.verdict.AgentExit = e.code
	if e.timedOut {
		r.verdict.AgentExit = record.ExitTimeLimit
		r.verdict.Note("the agent ran out of its %s", c.timeout)
	}
	return r.box.setNetwork(ctx, r.box.network)
}

// agentCommand gives the sandbox the agent's files, and returns how to run it.
func (r *run) agentCommand(ctx context.Context, s step) (command, error) {
	c := command{user: s.agent.user, timeout: s.agent.timeout, script: "true"}
	if err := r.box.must(ctx, "a command of agent.user", c); err != nil {
		return c, err
	}
	if r.Agent.Oracle {
		c.script = solutionDir + "/solve.sh >" + agentDir + "/oracle.txt 2>&1"
		c.env = build.Merged(map[string]string{"DEBIAN_FRONTEND": "noninteractive"}, r.task.solutionEnv)
		return c, r.uploadScript(ctx, r.box, solutionDir+"/solve.sh", s.solution)
	}
	if !r.Agent.isReal() {
		return c, nil
	}
	const (
		instruction = agentDir + "/instruction.md"
		setPath     = "PATH=$PATH:" + presetDir + "/bin; "
		piece       = 64 << 10 // an argument takes at most twice that
	)
	files := build.Merged(r.Agent.Preset.Files, map[string]string{instruction: s.instruction})
	for _, name := range slices.Sorted(maps.Keys(files)) {
		write := `f=${1/#\~/$HOME}; mkdir -p "$(dirname "$f")" && printf %s "$2" >"$f"`
		for runes := range slices.Chunk([]rune(cmp.Or(files[name], "\n")), piece/4) {
			if err := r.box.must(ctx, "writing "+name, command{script: write, args: []string{name, string(runes)}, user: c.user, timeout: overhead}); err != nil {
				return c, err
			}
			write = `printf %s "$2" >>"${1/#\~/$HOME}"`
		}
	}
	c.args, c.script = r.Agent.Command, setPath+`type -- "$1"`
	if err := r.box.must(ctx, "looking for the agent", c); err != nil {
		return c, err
	}
	c.script = setPath + `exec "$@" <` + instruction + " >" + agentDir + "/output.txt 2>&1"
	c.env = build.Merged(r.Agent.Preset.Env, r.task.otherEnv, map[string]string{"PADDOCK_ISOLATION": string(r.box.isolation)})
	if r.box.compose { // which has to be treated as having no VM of its own
		c.env["PADDOCK_ISOLATION"] = "namespace"
	}
	return c, nil
}
