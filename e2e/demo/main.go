// Demo runs jobs/agent.nomad.hcl under a private Nomad and Vault, shows what
// happened, checks it, and removes all that it started. It needs root, and
// nothing that it sends leaves the machine.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/e2e/internal/demojob"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	if err := testbed.Enter(); err != nil {
		return err
	}
	// A closed pipe or terminal is one more reason to clean up and stop.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()

	step("Choosing an isolation")
	isolation, err := chooseIsolation()
	if err != nil {
		return err
	}

	step("Starting Vault and Nomad in a private network")
	c, err := cluster.Start(ctx, map[string]string{"agents.hcl": jobs.Policy})
	if err != nil {
		return interrupted(ctx, err)
	}
	defer func() {
		step("Removing all that was started")
		err = errors.Join(err, c.Close())
	}()
	return interrupted(ctx, show(ctx, c, isolation))
}

// interrupted replaces whatever error a signal has caused.
func interrupted(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// chooseIsolation picks the strongest VM that can boot here.
func chooseIsolation() (plan.Isolation, error) {
	for _, isolation := range []plan.Isolation{plan.CloudHypervisor, plan.QEMU} {
		version, err := testbed.DefaultProbe(isolation)
		if err == nil {
			fmt.Printf("Using %s %s.\n", isolation, version)
			return isolation, nil
		}
		fmt.Printf("Not %s: %v.\n", isolation, err)
	}
	return "", errors.New("no VM can boot here; `paddock doctor` says more")
}

func show(ctx context.Context, c *cluster.Cluster, isolation plan.Isolation) error {
	step("Making a Python image and a stand-in for a model API, whose key goes to Vault")
	world, err := demojob.NewWorld(ctx, c.Vault)
	if err != nil {
		return err
	}
	defer world.Close()

	step("Running jobs/agent.nomad.hcl")
	run, err := world.Run(ctx, c.Nomad, isolation)
	if err != nil {
		return err
	}
	fmt.Println("The task is", run.State)

	step("The agent's output")
	fmt.Print(run.Stdout)

	step("Its audit log")
	if err := paddock(ctx, "audit", "show", run.Record); err != nil {
		return err
	}

	step("Checking")
	var failed bool
	for _, claim := range run.Check(ctx) {
		if claim.Err != nil {
			failed = true
			fmt.Printf("FAILED  %s: %v\n", claim.Text, claim.Err)
		} else {
			fmt.Println("ok     ", claim.Text)
		}
	}
	if failed {
		return fmt.Errorf("a check failed; the agent's standard error was:\n%s", strings.TrimSpace(run.Stderr))
	}
	return nil
}

func paddock(ctx context.Context, args ...string) error {
	binary, err := testbed.Binary()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", filepath.Base(binary), args[0], err)
	}
	return nil
}

func step(title string) { fmt.Printf("\n==> %s\n", title) }
