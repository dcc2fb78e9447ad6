package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxTrials bounds a batch, which keeps a byte in memory for each.
const maxTrials = 100_000_000

// batchOptions are the flags of `paddock batch`.
type batchOptions struct {
	startOptions
	batch         batch.Batch
	tasks, out    string
	labels        []string
	retryErrors   bool
	workerTimeout time.Duration
}

func batchCommand() *cobra.Command {
	var options batchOptions
	cmd := &cobra.Command{
		Use:   "batch [flags] --tasks FILE --out DIR [-- COMMAND [ARG]...]",
		Short: "Run many tasks, each in a fresh sandbox, here or on a Nomad cluster",
		Long: `Run each task of a JSON Lines or CSV file, and keep its result and record in DIR. The
flags and the command are for the tasks that do not have their own. If the batch is
interrupted, the same command takes it up.

The exit status is 0 if every trial was run, whether or not it passed; 1 if a bound
stopped the batch or a trial could not be run; and 2 for any other failure.`,
		Example: `  echo '{"id": "hello", "command": ["echo", "hi"]}' > tasks.jsonl
  paddock batch --image alpine --tasks tasks.jsonl --repeat 5 --out results`,
		RunE: options.run,
	}
	options.declare(cmd.Flags())
	return cmd
}

func (o *batchOptions) declare(flags *pflag.FlagSet) {
	b := &o.batch
	flags.StringVar(&o.tasks, "tasks", "", "read tasks from `FILE`, or with - from standard input")
	flags.StringVar(&o.out, "out", "", "keep results.jsonl and the records in `DIR`")
	flags.IntVar(&b.Parallel, "parallel", min(runtime.NumCPU(), 8), "run `N` trials at once")
	flags.IntVar(&b.Repeat, "repeat", 1, "run each task `N` times")
	flags.Int64Var(&b.Seed, "seed", 0, "derive each trial's PADDOCK_SEED from `N`")
	flags.StringArrayVar(&o.labels, "label", nil, "label each trial, as `K=V`")
	flags.IntVar(&b.Retries, "retries", 2, "run a trial up to `N` more times if the infrastructure fails it")
	flags.BoolVar(&o.retryErrors, "retry-errors", false, "also run the trials whose earlier result is an error")
	flags.DurationVar(&b.Deadline, "deadline", 0, "stop after `DURATION`, ending the trials that run")
	flags.IntVar(&b.MaxTokens, "max-tokens", 0, "start no trial once all together have used `N` tokens of models")
	flags.IntVar(&b.MaxFailures, "max-failures", 0, "start no trial once `N` have not passed")
	flags.DurationVar(&b.Patience, "patience", 5*time.Minute, "with --nomad, stop after `DURATION` with no worker, or never if 0")
	flags.DurationVar(&o.workerTimeout, "worker-timeout", time.Minute, "with --nomad, have a worker and this command give each other up after `DURATION` of silence")
	o.startOptions.declare(flags)
	for _, name := range []string{"record", "publish"} {
		_ = flags.MarkHidden(name) // it exists
	}
}

func (o *batchOptions) check() error {
	const maxParallel, maxRepeat = 10_000, 1_000_000
	b := &o.batch
	switch {
	case o.tasks == "" || o.out == "":
		return errors.New("give --tasks FILE and --out DIR; see `paddock batch --help`")
	case b.Parallel < 1 || b.Parallel > maxParallel:
		return fmt.Errorf("--parallel must be from 1 to %d", maxParallel)
	case b.Repeat < 1 || b.Repeat > maxRepeat:
		return fmt.Errorf("--repeat must be from 1 to %d", maxRepeat)
	case b.Retries < 0 || b.MaxTokens < 0 || b.MaxFailures < 0 || b.Deadline < 0 || b.Patience < 0:
		return errors.New("--retries, --deadline, --max-tokens, --max-failures and --patience cannot be negative")
	case o.workerTimeout < time.Second || o.workerTimeout > time.Hour:
		return errors.New("--worker-timeout must be from 1s to 1h")
	}
	b.Labels = map[string]string{}
	for _, label := range o.labels {
		name, value, ok := strings.Cut(label, "=")
		if !ok || name == "" {
			return fmt.Errorf("--label %s: write NAME=VALUE", label)
		}
		b.Labels[name] = value
	}
	return nil
}

func (o *batchOptions) run(cmd *cobra.Command, argv []string) (err error) {
	if err := o.check(); err != nil {
		return err
	}
	sandboxes, err := o.open(cmd.Flags()) // which checks the flags
	if err != nil {
		return err
	}
	o.imageOptional = true
	request, err := o.toRequest(cmd.Flags(), argv)
	if err != nil {
		return err
	}
	rules, err := policy.Load(o.policyPath)
	if err != nil {
		return err
	}
	b, local := o.batch, batch.Local{Host: o.host, Rules: rules, Request: request}
	if b.Tasks, err = o.readTasks(cmd.Context(), cmd.InOrStdin(), local); err != nil {
		return err
	}
	defer b.Tasks.Close()
	if trials := b.Tasks.Len() * b.Repeat; trials > maxTrials {
		return fmt.Errorf("the tasks and --repeat come to %d trials, and a batch takes at most %d", trials, maxTrials)
	}

	// Where the trials run, and who may run them, can change from one run to the next.
	settings := map[string]any{"spec": request.Spec, "env": request.Env, "user": request.User, "cpus": request.CPUs, "memory": request.Memory, "seed": b.Seed}
	if b.Dir, err = batch.OpenDir(o.out, settings, b.Tasks.Len()*b.Repeat); err != nil {
		return err
	}
	defer func() { warn(b.Dir.Close()) }()
	if o.retryErrors {
		if err := b.Dir.DropErrors(); err != nil {
			return err
		}
	}

	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	if b.NewWorker = local.NewWorker; o.nomad {
		first, err := b.Tasks.Get(0)
		if err != nil {
			return err
		}
		cluster, err := batch.NewCluster(ctx, b.Dir.ID, sandboxes.Placement(), request, first, o.workerTimeout)
		if err != nil {
			return err
		}
		defer func() { warn(cluster.Close()) }()
		b.NewWorker = cluster.NewWorker
	} else {
		_, err := o.host.Sweep(ctx)
		warn(err)
	}

	var progress batchProgress
	b.Progress, b.Notify = progress.show, progress.say
	counts, err := b.Run(ctx)
	progress.clear()
	return o.conclude(cmd.OutOrStdout(), counts, err)
}

func warn(err error) {
	if err != nil {
		say("while cleaning up: " + err.Error())
	}
}

// readTasks refuses, by its line, each task that is sure to be refused later.
func (o *batchOptions) readTasks(ctx context.Context, stdin io.Reader, local batch.Local) (*batch.Tasks, error) {
	name, source := "standard input", stdin
	if o.tasks != "-" {
		file, err := os.Open(o.tasks)
		if err != nil {
			return nil, fmt.Errorf("--tasks: %w", err)
		}
		defer file.Close()
		name, source = o.tasks, file
	}
	isolations := map[plan.Isolation]bool{}
	tasks, err := batch.ReadTasks(name, source, func(task *trial.Task) (err error) {
		if spec := local.Request.Spec; task.Image+task.Snapshot+spec.Image+spec.Snapshot == "" {
			return errors.New("the task has no image: give it one, or add --image, such as --image python:3.13-slim")
		}
		if task.Image != "" {
			if task.Image, err = absoluteImage(task.Image); err != nil {
				return err
			}
		}
		if err := batch.CheckSources(local.Request, *task, o.out); err != nil {
			return err
		} else if o.nomad {
			return batch.CheckForCluster(local.Request, *task)
		}
		p, err := local.Decide(ctx, *task)
		isolations[p.Isolation] = true
		return err
	})
	if err != nil {
		return nil, err
	}
	for isolation := range isolations {
		if err := checkIsolation(o.host, isolation); err != nil {
			return nil, errors.Join(err, tasks.Close())
		}
	}
	return tasks, nil
}

// untilSignal ends a context at the first signal, with the status to exit with as its
// cause. A second signal has its usual effect.
func untilSignal(parent context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as by nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	var waiting sync.WaitGroup
	waiting.Go(func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			cancel(exitStatus(record.ExitSignalBase + sig.(syscall.Signal)))
		case <-ctx.Done():
		}
	})
	return ctx, func() { cancel(nil); waiting.Wait() }
}

// conclude writes the summary, and returns the command's error.
func (o *batchOptions) conclude(w io.Writer, t batch.Counts, stopped error) error {
	status, interrupted := errors.AsType[exitStatus](stopped)
	_, bounded := errors.AsType[batch.LimitError](stopped)
	if stopped != nil && !interrupted && !bounded && t.Done() == t.Earlier {
		return stopped
	}
	writeSummary(w, t, o.out)
	left := t.Total - t.Done()
	switch {
	case interrupted:
		say(fmt.Sprintf("interrupted with %d trials to go; the same command resumes", left))
		return status
	case bounded:
		say(fmt.Sprintf("stopped with %d trials to go: %v", left, stopped))
		return exitStatus(exitNo)
	case stopped == nil && t.Errors > 0:
		say(fmt.Sprintf("%d trials could not be run; to try those again, add --retry-errors", t.Errors))
		return exitStatus(exitNo)
	}
	return stopped
}
