package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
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
	harbor        harborOptions
	// harborSettings are those of the flags that must stay the same between runs.
	harborSettings map[string]any
}

func batchCommand() *cobra.Command {
	var o batchOptions
	cmd := &cobra.Command{
		Use:   "batch [flags] --tasks FILE|DIR --out DIR [-- COMMAND [ARG]...]",
		Short: "Run many tasks, each in a fresh sandbox, here or on a Nomad cluster",
		Long: `Run each task of a JSON Lines or CSV file, and keep its result and record in DIR. The
flags and the command are for the tasks that do not have their own. If the batch is
interrupted, the same command takes it up. Given a directory of Harbor's tasks, it builds
each one's environment, runs the --agent there, and then the task's tests.

The exit status is 0 if every trial was run, whether or not it passed; 1 if a bound
stopped the batch or a trial could not be run; and 2 for any other failure.`,
		Example: `  echo '{"id": "hello", "command": ["echo", "hi"]}' > tasks.jsonl
  paddock batch --image alpine --tasks tasks.jsonl --repeat 5 --out results`,
		RunE: o.run,
	}
	flags, b := cmd.Flags(), &o.batch
	flags.StringVar(&o.tasks, "tasks", "", "read tasks from `FILE`, from a directory in Harbor's format, or with - from standard input")
	flags.StringVar(&o.out, "out", "", "keep results.jsonl and the records in `DIR`")
	flags.IntVar(&b.Parallel, "parallel", min(runtime.NumCPU(), 8), "run `N` trials at once")
	flags.IntVar(&b.Repeat, "repeat", 1, "run each task `N` times")
	flags.Int64Var(&b.Seed, "seed", 0, "derive each trial's PADDOCK_SEED from `N`")
	flags.StringArrayVar(&o.labels, "label", nil, "label each trial, as `K=V`")
	flags.IntVar(&b.Retries, "retries", 2, "run a trial up to `N` more times if the infrastructure fails it")
	flags.BoolVar(&o.retryErrors, "retry-errors", false, "also run the trials whose earlier result is an error")
	flags.DurationVar(&b.Deadline, "deadline", 0, "stop after `DURATION`, ending the trials that run")
	flags.IntVar(&b.MaxTokens, "max-tokens", 0, "stop once all trials together have used `N` tokens of models")
	flags.IntVar(&b.MaxFailures, "max-failures", 0, "start no trial once `N` have not passed")
	flags.DurationVar(&b.Patience, "patience", 5*time.Minute, "with --nomad, stop after `DURATION` with no worker, or never if 0")
	flags.DurationVar(&o.workerTimeout, "worker-timeout", time.Minute, "with --nomad, wait `DURATION` for a silent worker, as a worker does for this command")
	o.harbor.declare(flags)
	o.host.declareSpares(flags)
	o.declare(flags)
	o.imageOptional = true
	for _, name := range []string{"record", "publish"} {
		_ = flags.MarkHidden(name) // it exists
	}
	return cmd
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

func (o *batchOptions) run(cmd *cobra.Command, argv []string) error {
	if err := o.check(); err != nil {
		return err
	}
	c, request, err := o.open(cmd.Flags(), argv)
	if err != nil {
		return err
	}
	defer c.Close()
	backend, err := o.backend(cmd.Flags(), c, request, argv)
	if err != nil {
		return err
	}
	tasks, err := o.readTasks(cmd, backend)
	if err != nil {
		return err
	}
	defer tasks.Close()
	if len(tasks.Extras) > 0 {
		say(fmt.Sprintf("ignoring %.100q, which no task has: to give data to a task, use env, files or labels", tasks.Extras))
	}
	dir, err := o.openDir(request, tasks.Len()*o.batch.Repeat)
	if err != nil {
		return err
	}
	defer func() { warnOfCleanup(dir.Close()) }()
	_ = batch.Remember(o.out) // for the console: a user with no home can still run a batch
	if o.retryErrors {
		if err := dir.DropErrors(); err != nil {
			return err
		}
	}

	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	if err := backend.Open(ctx, dir.ID, tasks); err != nil {
		return err
	}
	defer func() { warnOfCleanup(backend.Close()) }()

	var progress batchProgress
	b := o.batch
	b.Tasks, b.Request, b.Dir, b.NewWorker = tasks, request, dir, backend.NewWorker
	b.Progress, b.Notify = progress.show, progress.say
	summary, err := b.Run(ctx)
	progress.clear()
	return o.conclude(cmd.OutOrStdout(), summary, err)
}

func warnOfCleanup(err error) {
	if err != nil {
		say("while cleaning up: " + err.Error())
	}
}

func (o *batchOptions) backend(flags *pflag.FlagSet, c *client.Client, request policy.Request, argv []string) (batch.Backend, error) {
	if info, err := os.Stat(o.tasks); err == nil && info.IsDir() {
		return o.harborBackend(flags, c, request, argv)
	} else if err != nil && o.tasks != "-" {
		return nil, fmt.Errorf("--tasks: %w", err)
	}
	if err := refuseHarborFlags(flags); err != nil {
		return nil, err
	}
	if o.nomad {
		return batch.NewCluster(c, request, o.workerTimeout), nil
	}
	host, err := o.host.open()
	if err != nil {
		return nil, err
	}
	rules, err := policy.Load(o.policyPath)
	if err != nil {
		return nil, err
	}
	return host.batchBackend(rules, request), nil
}

func (o *batchOptions) readTasks(cmd *cobra.Command, backend batch.Backend) (*batch.Tasks, error) {
	if o.tasks == "-" {
		return backend.ReadTasks(cmd.Context(), "standard input", cmd.InOrStdin(), o.out)
	}
	file, err := os.Open(o.tasks)
	if err != nil {
		return nil, fmt.Errorf("--tasks: %w", err)
	}
	defer file.Close()
	return backend.ReadTasks(cmd.Context(), o.tasks, file, o.out)
}

func (o *batchOptions) openDir(request policy.Request, trials int) (*batch.Dir, error) {
	if trials > maxTrials {
		return nil, fmt.Errorf("the tasks and --repeat come to %d trials, and a batch takes at most %d", trials, maxTrials)
	}
	// These must stay the same between runs. Where the trials run, and under which policy, may change.
	settings := map[string]any{"spec": request.Spec, "env": request.Env, "user": request.User, "cpus": request.CPUs, "memory": request.Memory, "seed": o.batch.Seed}
	settings["harbor"] = o.harborSettings
	return batch.OpenDir(o.out, settings, trials)
}

// conclude writes the summary, and returns the command's error.
func (o *batchOptions) conclude(w io.Writer, t batch.Summary, stopped error) error {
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
