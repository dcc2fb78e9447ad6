package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// A runningVM is a sandbox whose shell script takes turns with the benchmark.
type runningVM struct {
	pid    int // the VMM's
	input  io.Writer
	output *bufio.Scanner
}

// withVM runs a script in a VM, and calls use once it has printed a line. The script must end with its input.
func (b *bench) withVM(ctx context.Context, v vmm, flags []string, script string, use func(runningVM) error) (err error) {
	cmd := command(ctx, b.sandboxed(v.isolation, append(flags, "--", "sh", "-c", script)...)...)
	cmd.Stderr = os.Stderr
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	if err := errors.Join(inputErr, outputErr, cmd.Start()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, input.Close(), cmd.Wait()) }()

	vm := runningVM{input: input, output: bufio.NewScanner(output)}
	if !vm.output.Scan() {
		return errors.New("the VM printed nothing")
	}
	boxes, err := b.host.List()
	if err != nil {
		return err
	}
	if len(boxes) != 1 {
		return fmt.Errorf("%d sandboxes are running, not 1", len(boxes))
	}
	vm.pid, err = testbed.FindPart(b.host.StateDir, boxes[0].ID(), "machine")
	if err != nil {
		return err
	}
	return use(vm)
}

// step sends the script a line, and waits for its next.
func (vm runningVM) step() error {
	if _, err := io.WriteString(vm.input, "\n"); err != nil {
		return err
	}
	if !vm.output.Scan() {
		return errors.New("the VM's script ended early")
	}
	return nil
}

// resident returns the VMM's resident memory in MiB.
func (vm runningVM) resident() (float64, error) {
	sizes, err := readSizes(fmt.Sprintf("/proc/%d/smaps_rollup", vm.pid))
	return sizes["Rss"], err
}

func (b *bench) freed(ctx context.Context) error {
	const (
		usedMiB = 300
		// The buffer is full once dd writes, and lasts until its reader has gone.
		script = `exec 3<&0; dd if=/dev/zero bs=%dM count=1 2>/dev/null | { head -c1 >/dev/null; echo full; read line <&3; }; echo freed; cat`
	)
	return b.eachVMM(func(v vmm) error {
		size := []string{"--memory", "768MiB"} // the usual one leaves a workload too little
		if _, err := output(ctx, b.sandboxed(v.isolation, append(size, "--", "true")...)...); err != nil {
			return err
		}
		fmt.Printf("A VM that used %d MiB and freed it, and its VMM's resident memory a minute later: %s\n", usedMiB, v.title)
		for _, start := range []struct {
			name  string
			flags []string
		}{{"booted", append(size, "--always-boot")}, {"from the boot cache", size}} {
			err := b.withVM(ctx, v, start.flags, fmt.Sprintf(script, usedMiB), func(vm runningVM) error {
				peak, after, err := vm.residentAroundStep(ctx, time.Minute)
				if err != nil {
					return err
				}
				share := 100 * (peak - after) / usedMiB
				fmt.Printf("  %-22s from %.0f to %.0f MiB, %.0f%% back%s\n", start.name, peak, after, share, target{least: 80}.judge(share, "%"))
				return nil
			})
			if err != nil {
				return fmt.Errorf("%s: %w", start.name, err)
			}
		}
		return nil
	})
}

// residentAroundStep measures the VMM before the script's next step, and some time after it.
func (vm runningVM) residentAroundStep(ctx context.Context, wait time.Duration) (before, after float64, err error) {
	before, err = vm.resident()
	if err := errors.Join(err, vm.step()); err != nil {
		return 0, 0, err
	}
	select {
	case <-time.After(wait):
		after, err = vm.resident()
		return before, after, err
	case <-ctx.Done():
		return 0, 0, context.Cause(ctx)
	}
}
