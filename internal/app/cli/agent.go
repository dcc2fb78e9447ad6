package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/app/agent"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/files/apply"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// agentOptions are the flags of `paddock agent`.
type agentOptions struct {
	startOptions
	branch      string
	printPreset bool
}

func agentCommand() *cobra.Command {
	var o agentOptions
	cmd := &cobra.Command{
		Use:   "agent [flags] " + strings.Join(agent.Names(), "|") + "|FILE [-- ARG...]",
		Short: "Run a coding agent on a copy of the repository that you are in",
		Long: `Run a coding agent in a sandbox, on a copy of the repository that you are in. The agent is
installed the first time, and uses the key in your usual variable without seeing it. When it
exits you are shown what it changed, was denied and spent, and are offered its work as a branch.

With arguments after --, it runs headless. The exit status is the agent's, or else as for run.`,
		Example: `  sudo --preserve-env=ANTHROPIC_API_KEY paddock agent claude
  paddock agent codex --nomad --branch fix -- "Fix the failing test"
  paddock agent gemini --print > mine.hcl`,
		ValidArgs: agent.Names(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 || cmd.ArgsLenAtDash() == 0 {
				return fmt.Errorf("name an agent: %s, or the path of a preset", strings.Join(agent.Names(), ", "))
			}
			if len(args) > 1 && cmd.ArgsLenAtDash() != 1 {
				return fmt.Errorf("the agent's arguments go after --, as in `paddock agent %s -- PROMPT`", printable.Word(args[0]))
			}
			return o.run(cmd, args[0], args[1:])
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&o.branch, "branch", "b", "", "put the work on the new branch `NAME` without asking")
	flags.BoolVarP(&o.tty, "tty", "t", false, "give the agent your terminal although it has arguments")
	flags.BoolVar(&o.printPreset, "print", false, "check the preset and print it, to be copied and changed")
	var ofRun pflag.FlagSet
	o.declare(&ofRun)
	ofRun.VisitAll(func(flag *pflag.Flag) {
		if !slices.Contains([]string{"config", "entrypoint", "setup", "snapshot", "disk-only", "record", "publish"}, flag.Name) {
			flags.AddFlag(flag)
		}
	})
	return cmd
}

func (o *agentOptions) run(cmd *cobra.Command, name string, args []string) error {
	preset, err := agent.Load(name)
	if err != nil {
		return err
	}
	if o.printPreset {
		text, err := agent.Source(name)
		if err == nil {
			_, err = cmd.OutOrStdout().Write(text)
		}
		return err
	}
	options := agent.Options{Preset: preset, Headless: len(args) > 0 && !o.tty, Args: args}
	if !options.Headless && !term.IsTerminal(unix.Stdin) {
		return fmt.Errorf("standard input is not a terminal: to run the agent without one, give it a task, as in `paddock agent %s -- PROMPT`", name)
	}
	o.startFrom(cmd.Flags(), preset.Request)
	options.Checkout, err = o.findWorkspace(cmd.Context())
	if err != nil {
		return err
	}
	c, err := o.connect(cmd.Flags(), name, &options)
	if err != nil {
		return err
	}
	defer c.Close()

	// If the reader of our output goes, as head does, the session must still be ended and its work offered.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	session, err := agent.Start(ctx, c, options)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	// Signals are now the agent's. They are still caught, so that one more Ctrl-C than it needed loses nothing.
	ctx = cmd.Context()
	found, runErr, err := attend(ctx, session, options.Headless)
	stop()
	if err != nil {
		return errors.Join(runErr, err)
	}
	return o.conclude(ctx, found, options, runErr)
}

// startFrom takes from a preset what the flags leave out. Their hosts and credentials add to its own.
func (o *agentOptions) startFrom(flags *pflag.FlagSet, preset policy.Request) {
	o.base = preset.Spec
	o.request.User, o.request.Memory = cmp.Or(o.request.User, preset.User), preset.Memory
	if !flags.Changed("cpus") {
		o.request.CPUs = preset.CPUs
	}
	o.spec.Credentials = slices.Concat(o.base.Credentials, o.spec.Credentials)
	if o.base.Egress != nil {
		o.egress.Allow = slices.Concat(o.base.Egress.Allow, o.egress.Allow)
	}
}

// findWorkspace makes the repository that we are in the workspace, unless another was named.
func (o *agentOptions) findWorkspace(ctx context.Context) (apply.Checkout, error) {
	if o.files.workspace != "" || o.base.Workspace != nil {
		return apply.Checkout{}, nil
	}
	checkout, err := apply.FindCheckout(ctx, ".")
	if err != nil {
		return checkout, fmt.Errorf("run this in a git repository, or name what to work on with --workspace: %w", err)
	}
	if o.branch != "" { // better now than after the agent's work
		if err := checkout.CheckNewBranch(ctx, o.branch); err != nil {
			return checkout, fmt.Errorf("--branch: %w", err)
		}
	}
	if !o.nomad {
		o.base.Workspace = &plan.Workspace{Local: checkout.Top}
		return checkout, nil
	}
	workspace, dirty, err := agent.RemoteWorkspace(ctx, checkout)
	if dirty {
		say(fmt.Sprintf("the agent gets commit %.12s, without your uncommitted changes", workspace.Ref))
	}
	o.base.Workspace = workspace
	return checkout, err
}

// connect fills in the session's request, and returns a client, which the caller closes.
func (o *agentOptions) connect(flags *pflag.FlagSet, name string, options *agent.Options) (c *client.Client, err error) {
	if o.nomad {
		c, options.Request, err = o.open(flags, nil)
		return c, err
	}
	if _, err := o.placement.parse(o.nomad); err != nil {
		return nil, err
	}
	host, err := o.host.open()
	if err != nil {
		return nil, err
	}
	options.Request, err = o.toRequest(flags, nil)
	if err != nil {
		return nil, err
	}
	rules, err := options.Preset.Policy(o.policyPath)
	if err != nil {
		return nil, err
	}
	if err := agent.CheckKeys("agent "+name, rules, options.Request.Spec.Credentials); err != nil {
		return nil, err
	}
	return host.verboseClient(rules), nil
}

// attend runs the agent on our standard streams, and ends the session whatever becomes of it.
func attend(ctx context.Context, session *agent.Session, headless bool) (_ *client.Record, runErr, err error) {
	box := session.Sandbox
	if found, err := box.Record(ctx); err == nil {
		say(fmt.Sprintf("the sandbox is %s, and its record is %s", box.Name, found))
	}
	// A headless agent waits for the end of its input, which a terminal would not bring.
	exec := execOptions{command: session.Command, tty: !headless, interactive: !headless || !term.IsTerminal(unix.Stdin)}
	runErr = asFromShell(exec.runIn(ctx, box))
	found, err := session.End(ctx)
	return found, runErr, err
}

// conclude sums up a session, offers its work, and returns what to exit with.
func (o *agentOptions) conclude(ctx context.Context, found *client.Record, options agent.Options, runErr error) error {
	summary, err := agent.Summarize(found)
	if err != nil {
		return errors.Join(runErr, err)
	}
	for _, line := range summary.Lines() {
		say(line)
	}
	result := summary.Result
	summarizeWork(result, found.Name)
	resultErr := exitWith(result)
	var branchErr error
	if w := result.Workspace; w != nil && (w.Changed > 0 || w.History != nil) {
		branchErr = o.offerBranch(ctx, found, options, result.ID)
	}
	if result.Outcome != record.Exited || result.Omitted != nil {
		runErr = nil // which only follows from that
	}
	return cmp.Or(branchErr, runErr, resultErr)
}

func (o *agentOptions) offerBranch(ctx context.Context, found *client.Record, options agent.Options, id string) error {
	if o.branch == "" {
		if options.Headless || options.Checkout.Top == "" || !term.IsTerminal(unix.Stdin) {
			return nil
		}
		if !slices.Contains([]string{"", "y", "yes"}, prompt(fmt.Sprintf("Put the work on the branch paddock/%s? [Y/n] ", id))) {
			return nil
		}
	}
	keys := trustOptions{host: o.host}
	trust, err := client.KnownKeys(ctx, keys.ownKeys()...)
	if err != nil {
		return err
	}
	var branch strings.Builder // standard output is the agent's
	err = applyRecord(ctx, &branch, found, trust, apply.Options{Dir: cmp.Or(options.Checkout.Top, "."), Branch: o.branch}, false)
	if branch.Len() > 0 {
		say("the work is on the branch " + strings.TrimSpace(branch.String()))
	}
	return err
}
