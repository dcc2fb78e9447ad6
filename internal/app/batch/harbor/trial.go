package harbor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The directories that Harbor's tasks rely on.
const (
	agentDir     = "/logs/agent"
	verifierDir  = "/logs/verifier"
	artifactsDir = "/logs/artifacts"
	testsDir     = "/tests"
	solutionDir  = "/solution"
)

const (
	// overhead is the time that a step has for copying files, and for its setup.sh.
	overhead = 5 * time.Minute
	// roomTimeout is how long a separate verifier waits for a full node or cluster.
	roomTimeout = 10 * time.Minute
)

var errOtherImage = errors.New("the node has another build of the task's image")

// A failure is something that went wrong inside a sandbox that still works. Before the agent
// has run, it is the task's fault. Afterwards it is the agent's.
type failure string

func (f failure) Error() string { return string(f) }

func isFailure(err error) bool { return errors.As(err, new(failure)) }

// withCause says what the batch should do about a trial's error.
func withCause(err error) error {
	_, isDenial := errors.AsType[policy.Problems](err)
	switch {
	case err == nil, errors.Is(err, client.ErrDrained), errors.Is(err, syscall.ENOSPC) && !wire.IsRemote(err):
		return err
	case errors.Is(err, wire.NoRoom):
		return trial.NewError(trial.Busy, err)
	case isDenial, errors.Is(err, wire.Denied), isFailure(err):
		return trial.NewError(trial.Refused, err)
	}
	return trial.NewError(trial.Fault, err)
}

// A run is one attempt at a trial.
type run struct {
	*Backend
	trial trial.Trial
	task  *task
	dir   string // for its record

	// box is the agent's sandbox, and last the one that the verdict is sealed in.
	box, last *sandbox
	// exposed is the sandbox in use, once the agent or its work has been in it.
	exposed *sandbox
	rewards []rewards
	verdict batch.Verdict
}

func (r *run) run(ctx context.Context) (err error) {
	for _, s := range r.task.steps { // no agent is paid for a trial that cannot be judged
		if s.separate != nil {
			if _, _, err := r.image(ctx, r.task, *s.separate, false); err != nil {
				return err
			}
		}
	}
	r.box, err = r.open(ctx, r.task.environment, r.lifetime(), true)
	if err != nil {
		return err
	}
	r.box.recordDir, r.last = r.dir, r.box
	r.addRunning(1)
	defer func() {
		r.addRunning(-1)
		r.box.remove()
		r.last.remove()
	}()
	err = r.prepare(ctx)
	if err == nil {
		err = r.runSteps(ctx)
	}
	if r.wasDrained(ctx, err) {
		return r.leave(ctx)
	}
	if ctx.Err() != nil || err != nil && r.verdict.Steps == 0 || errors.Is(err, syscall.ENOSPC) && !wire.IsRemote(err) {
		return cmp.Or(context.Cause(ctx), err)
	}
	if err != nil {
		r.last.HasEnded(ctx) // which lets one that is going down find its own outcome
	}
	switch {
	case err == nil:
	case r.isAgents(ctx, err):
		r.verdict.Failure = err.Error()
	default:
		r.verdict.Fault = err.Error()
	}
	if len(r.rewards) > 0 && !r.task.finalReward {
		r.verdict.Rewards = meanOf(r.rewards)
	} else if err == nil {
		r.verdict.Rewards = r.rewards[len(r.rewards)-1]
	}
	if r.last.ended { // its separate verifier did not start
		return errors.New(r.verdict.Fault)
	}
	// The record of a sandbox that has ended has no verdict, and says whose doing that was.
	err = r.last.label(ctx, batch.LabelVerdict, r.verdict.String())
	if r.wasDrained(ctx, err) {
		return r.leave(ctx)
	}
	if err != nil && !r.last.HasEnded(ctx) {
		return fmt.Errorf("record the verdict: %w", err)
	}
	return errors.Join(r.box.end(ctx), r.last.end(ctx))
}

// wasDrained reports whether an error came from a drain. That cannot be told once the sandbox has been removed.
func (r *run) wasDrained(ctx context.Context, err error) bool {
	return err != nil && (errors.Is(err, client.ErrDrained) || r.box.IsDisplaced(ctx) || r.last.IsDisplaced(ctx))
}

// leave ends an attempt that a drain has cut short.
func (r *run) leave(ctx context.Context) error {
	_ = r.box.end(ctx) // its record is wanted only for the tokens that it used
	return client.ErrDrained
}

// isAgents reports whether an error came from what the agent left in a sandbox, such as a full disk or a
// missing shell, and not from a lost connection, an operator or this machine.
func (r *run) isAgents(ctx context.Context, err error) bool {
	if r.exposed == nil {
		return false
	}
	if isFailure(err) || errors.Is(err, errTooMuch) || errors.As(err, new(tarfile.InvalidError)) && !wire.IsRemote(err) {
		return true
	}
	_, probe := r.exposed.guest.Processes(ctx)
	return wire.IsRemote(err) && probe == nil
}

// lifetime returns how long the agent's sandbox can be needed, or 0 if that has no bound.
func (r *run) lifetime() time.Duration {
	total := r.task.environment.health.longest()
	for i, s := range r.task.steps {
		if s.agent.timeout == 0 {
			return 0
		}
		total += overhead + s.health.longest() + s.agent.timeout + s.verifier.timeout
		for _, hook := range s.hooks {
			total += hook.timeout
		}
		if s.separate != nil && i < len(r.task.steps)-1 {
			total += roomTimeout + s.separate.buildTimeout
		}
	}
	return total
}

// open starts an environment, with its services and its first network. The caller ends it.
func (r *run) open(ctx context.Context, e environment, lifetime time.Duration, forAgent bool) (*sandbox, error) {
	img, forget, err := r.image(ctx, r.task, e, forAgent)
	if err != nil {
		return nil, err
	}
	if e.compose && lifetime > 0 {
		lifetime += e.buildTimeout
	}
	spec := client.Spec{Node: img.Node, Disposable: true, Request: r.sized(e, lifetime)}
	spec.User, spec.Spec.Image, spec.Spec.Entrypoint, spec.Spec.WorkDir = rootUser, img.Ref(), []string{""}, "/"
	spec.Spec.Command = plan.IdleCommand
	spec.Spec.Privileged = spec.Spec.Privileged || e.compose
	if r.trial.MaxTokens > 0 {
		spec.Batch = plan.BatchBudget{ID: r.trial.Batch, MaxTokens: r.trial.MaxTokens, Used: r.trial.UsedTokens}
	}
	labels := r.trial.Labels()
	labels[batch.LabelImage], labels[batch.LabelVerification] = img.ID, r.task.verification()
	if preset := r.Agent.Preset.Request.Spec; forAgent {
		spec.Spec.Credentials = slices.Concat(spec.Spec.Credentials, preset.Credentials)
		if preset.Egress != nil { // its other hosts are for its set-up
			spec.Spec.Egress = merged(spec.Spec.Egress, &policy.EgressSpec{Rules: preset.Egress.Rules, Deny: preset.Egress.Deny})
		}
	} else {
		labels[batch.LabelJudges] = r.box.Name
	}
	s, err := r.start(ctx, spec, labels)
	if err != nil {
		forget() // its node may be full or gone
		return nil, err
	}
	s.environment, s.vars = e, build.Merged(r.task.otherEnv, e.env, r.trial.Vars())
	if err := r.launch(ctx, s, img, forAgent); err != nil {
		if errors.Is(err, errOtherImage) {
			forget()
		}
		if s.IsDisplaced(ctx) {
			err = client.ErrDrained
		}
		s.remove()
		return nil, err
	}
	return s, nil
}

func (t *task) verification() string {
	if slices.ContainsFunc(t.steps, func(s step) bool { return s.separate == nil }) {
		return batch.Shared
	}
	return batch.Separate
}

func (r *run) launch(ctx context.Context, s *sandbox, img client.Image, forAgent bool) error {
	found, err := s.FindImage(ctx, img.Name)
	if err != nil {
		return fmt.Errorf("check the sandbox's image: %w", err)
	}
	if found.ID != img.ID {
		return errOtherImage
	}
	if err := s.label(ctx, batch.LabelNode, cmp.Or(s.NodeName, "localhost")); err != nil {
		return err
	}
	s.services = direct{s.guest, img.Config.User, img.Config.WorkingDir}
	if s.compose { // whose images are pulled and built with all that the batch allows
		if err := s.startCompose(ctx, r.task.dir, forAgent && r.Agent.Preset.Request.Spec.Setup != nil); err != nil {
			return err
		}
	}
	if err := s.setNetwork(ctx, s.network); err != nil {
		return err
	}
	const makeDirs = `mkdir -p "$@" && chmod 777 "$1" "$2" "$3"`
	if err := s.asRoot(ctx, "bash, which the image needs,", makeDirs, agentDir, verifierDir, artifactsDir, cmp.Or(s.workdir, "/")); err != nil {
		return err
	}
	e, err := s.run(ctx, command{script: "pwd", timeout: overhead})
	if err := cmp.Or(err, e.err("pwd")); err != nil {
		return err
	}
	s.workdir = strings.TrimSpace(string(e.output))
	if entrypoint := img.Config.Entrypoint; len(entrypoint) > 0 && !s.compose {
		argv := slices.Concat(entrypoint, []string{"sh", "-c", "sleep infinity"})
		p, err := s.guest.Start(ctx, interact.Command{Argv: argv, Env: s.vars, User: img.Config.User, Dir: cmp.Or(img.Config.WorkingDir, "/")})
		if err != nil {
			return fmt.Errorf("start the image's ENTRYPOINT: %w", err)
		}
		_ = p.Close() // it goes on
	}
	if s.copyDir {
		return s.upload(ctx, filepath.Join(r.task.dir, s.dir), s.workdir, nil)
	}
	return nil
}

// prepare finds what is wrong with the task while that cannot be the agent's doing.
func (r *run) prepare(ctx context.Context) error {
	if err := r.box.awaitHealth(ctx, r.box.health, ""); err != nil {
		return err
	}
	first := r.task.steps[0] // a later one's user may be made by an earlier step
	if first.separate == nil && first.verifier.user != "" {
		return r.box.must(ctx, "a command of verifier.user", command{script: "true", user: first.verifier.user, timeout: overhead})
	}
	return nil
}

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

// fetch copies a file or a directory of a service to a name in root, and reports whether it was there.
func (s *sandbox) fetch(ctx context.Context, a artifact, root *os.Root, name string) (found bool, err error) {
	err = s.get(ctx, a.Service, s.absolute(a.Source), func(archive io.Reader) error { return extract(archive, root, name, a.Exclude) })
	if errors.Is(err, wire.NotFound) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("copy %s: %w", a.Source, err)
	}
	_, err = root.Lstat(name) // a link is left out
	return err == nil, nil
}

// collect runs the collect hooks, and copies the agent's logs and the artifacts. It returns those that were
// there, with their places in root. The main service's come first, since stopping it keeps it from changing the others'.
func (r *run) collect(ctx context.Context, s step, root *os.Root, stopMain bool) (collected []artifact, err error) {
	// What the agent has made too large or unreadable is left out, as in Harbor.
	fetch := func(a artifact) (bool, error) {
		found, err := r.box.fetch(ctx, a, root, a.Destination)
		if err != nil && r.isAgents(ctx, err) {
			r.verdict.Note("%v", err)
			return false, nil
		}
		return found, err
	}
	if _, err := fetch(artifact{Source: agentDir, Service: mainService, Destination: "agent"}); err != nil {
		return nil, err
	}
	for _, isMain := range []bool{true, false} {
		if !isMain && stopMain {
			if err := r.box.stopMain(ctx); err != nil {
				return nil, err
			}
		}
		for _, hook := range s.hooks {
			if (hook.service == mainService) != isMain {
				continue
			}
			if err := r.box.must(ctx, "a collect command", hook); isFailure(err) {
				r.verdict.Note("%v", err)
			} else if err != nil {
				return nil, err
			}
		}
		for _, a := range s.artifacts {
			a.Destination = path.Join("artifacts", cmp.Or(a.Destination, a.Source))
			if _, err := root.Lstat(a.Destination); (a.Service == mainService) != isMain || err == nil { // the first claim holds
				continue
			}
			found, err := fetch(a)
			if err != nil {
				return nil, err
			}
			if found {
				collected = append(collected, a)
			}
		}
	}
	return collected, nil
}

// verifySeparately runs a step's tests in a new sandbox, which gets nothing of the agent's but the artifacts.
func (r *run) verifySeparately(ctx context.Context, s step, root *os.Root, collected []artifact, isLast bool) (rewards, error) {
	r.exposed = nil
	if isLast { // which makes room
		if err := r.box.label(ctx, batch.LabelJudgedAs, r.box.Name); err != nil {
			return nil, err
		}
		if err := r.box.end(ctx); err != nil {
			return nil, err
		}
	}
	judge, err := r.open(ctx, *s.separate, overhead+s.verifier.timeout, false)
	for began := time.Now(); errors.Is(err, wire.NoRoom) && time.Since(began) < roomTimeout && sleep(ctx, 2*time.Second) == nil; {
		judge, err = r.open(ctx, *s.separate, overhead+s.verifier.timeout, false)
	}
	if err != nil {
		return nil, fmt.Errorf("start the verifier: %w", err)
	}
	judge.recordDir = filepath.Join(r.dir, record.VerifierDir)
	if isLast {
		r.last = judge
		return r.judge(ctx, judge, s, root, collected)
	}
	judge.recordDir += "-" + s.name
	got, err := r.judge(ctx, judge, s, root, collected)
	if err != nil && judge.IsDisplaced(ctx) {
		judge.remove()
		return nil, client.ErrDrained
	}
	if err != nil && r.isAgents(ctx, err) { // which cannot be told once it has ended
		err = failure(err.Error())
	}
	if err != nil {
		judge.HasEnded(ctx) // as for the last sandbox
	}
	if endErr := judge.end(ctx); endErr != nil {
		r.exposed = nil
		return nil, endErr
	}
	if result, _ := record.ReadResult(judge.recordDir); err != nil && batch.EndedFromInside(result) {
		err = failure("the verifier's sandbox ended: " + result.Explanation())
	}
	return got, err
}

func (r *run) judge(ctx context.Context, judge *sandbox, s step, root *os.Root, collected []artifact) (rewards, error) {
	const check = `[ -n "$1" ] || [ -e ` + testsDir + `/test.sh ]`
	if err := judge.must(ctx, "looking for test.sh as verifier.user", command{script: check, args: s.tests, user: s.verifier.user, timeout: overhead}); err != nil {
		return nil, err
	}
	if err := judge.label(ctx, batch.LabelExposed, "true"); err != nil {
		return nil, err
	}
	r.exposed = judge
	for _, a := range collected {
		target := judge.absolute(a.Source)
		if err := judge.asRoot(ctx, "making room for "+target, `rm -rf -- "$1" 2>/dev/null; mkdir -p -- "$2"`, target, path.Dir(target)); err != nil {
			return nil, err
		}
		archive := pack(filepath.Join(root.Name(), a.Destination), path.Base(target), nil)
		err := judge.put(ctx, path.Dir(target), archive)
		_ = archive.Close() // a pipe
		if err != nil {
			return nil, fmt.Errorf("give the verifier %s: %w", target, err)
		}
	}
	if err := judge.empty(ctx, verifierDir); err != nil {
		return nil, err
	}
	return r.verify(ctx, judge, s, root)
}

// verify runs a step's tests. Their exit status means nothing.
func (r *run) verify(ctx context.Context, in *sandbox, s step, root *os.Root) (rewards, error) {
	if err := in.setNetwork(ctx, s.verifier.network); err != nil {
		return nil, err
	}
	const dropRewards = `rm -rf "$1"/reward.txt "$1"/reward.json "$1"/test-stdout.txt && mkdir -p "$1" && chmod 777 "$1"`
	if err := in.asRoot(ctx, "removing old rewards", dropRewards, verifierDir); err != nil {
		return nil, err
	}
	if err := r.uploadScript(ctx, in, testsDir+"/test.sh", s.tests...); err != nil {
		return nil, err
	}
	e, err := in.run(ctx, command{script: testsDir + "/test.sh >" + verifierDir + "/test-stdout.txt 2>&1", user: s.verifier.user, env: s.verifierEnv, timeout: s.verifier.timeout})
	if err != nil {
		return nil, err
	}
	if _, err := in.fetch(ctx, artifact{Source: verifierDir, Service: mainService}, root, "verifier"); err != nil {
		return nil, err
	}
	if e.timedOut {
		return nil, e.err("the verifier")
	}
	got, err := readRewards(filepath.Join(root.Name(), "verifier"))
	if err != nil {
		return nil, failure(err.Error())
	}
	return got, in.setNetwork(ctx, in.network)
}
