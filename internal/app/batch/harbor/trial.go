package harbor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	case errors.As(err, new(build.CutOffError)):
		return trial.NewError(trial.CutOff, err)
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
			if _, err := r.image(ctx, *s.separate, false); err != nil {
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
	if ctx.Err() != nil || err != nil && r.verdict.Steps == 0 || errors.As(err, new(build.CutOffError)) || errors.Is(err, syscall.ENOSPC) && !wire.IsRemote(err) {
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
	img, err := r.image(ctx, e, forAgent)
	if err != nil {
		return nil, err
	}
	if e.compose && lifetime > 0 {
		lifetime += e.buildTimeout
	}
	spec := client.Spec{Node: img.Node, Disposable: true, Batch: r.trial.Claim(), Request: r.sized(e, lifetime)}
	spec.User, spec.Spec.Image, spec.Spec.Entrypoint, spec.Spec.WorkDir = rootUser, img.Ref(), []string{""}, "/"
	spec.Spec.Command = plan.IdleCommand
	spec.Spec.Privileged = spec.Spec.Privileged || e.compose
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
		img.forget() // its node may be full or gone
		return nil, err
	}
	s.environment, s.vars = e, build.Merged(r.task.otherEnv, e.env, r.trial.Vars())
	if err := r.launch(ctx, s, img, forAgent); err != nil {
		if errors.Is(err, errOtherImage) {
			img.forget()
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

func (r *run) launch(ctx context.Context, s *sandbox, img *builtImage, forAgent bool) error {
	found, err := s.FindImage(ctx, img.Name)
	if err != nil {
		return fmt.Errorf("check the sandbox's image: %w", err)
	}
	if found.ID != img.ID {
		return errOtherImage
	}
	node := cmp.Or(s.NodeName, "localhost")
	if err := s.label(ctx, batch.LabelNode, node); err != nil {
		return err
	}
	s.services = direct{s.guest, img.Config.User, img.Config.WorkingDir}
	uses := img.uses(node)
	if s.compose { // whose images are pulled and built with all that the batch allows
		pulled, err := s.startCompose(ctx, r.task.dir, forAgent && r.Agent.Preset.Request.Spec.Setup != nil)
		if err != nil {
			return err
		}
		uses = append(uses, pulled...)
	}
	text, _ := json.Marshal(uses) // plain data
	if err := s.label(ctx, batch.LabelImages, string(text)); err != nil {
		return err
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
