// Bench measures Paddock beside its peers, and prints medians, ratios and targets. It
// needs root, and nothing that it sends leaves the machine. docs/performance.md has
// the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// A row is a measurement that can be asked for by name.
type row struct {
	name, summary string
	measure       func(*bench, context.Context) error
}

var rows = []row{
	{"start", "paddock run of true, beside runc, bubblewrap and runsc", (*bench).start},
	{"spares", "the same on a node that has spares, beside runc", (*bench).spares},
	{"pool", "a warm sandbox's first command, beside runc", (*bench).pool},
	{"boot", "a cold VM, beside the bare VMM", (*bench).boot},
	{"cached", "a VM from the boot cache, beside the bare VMM restoring the same memory", (*bench).cached},
	{"restore", "a VM from a snapshot, beside the bare VMM", (*bench).restore},
	{"dispatch", "one Nomad job, beside raw_exec", (*bench).dispatch},
	{"batch", "many trials on Nomad, beside raw_exec", (*bench).batch},
	{"download", "TLS passed through and inspected, beside Squid and nginx", (*bench).download},
	{"requests", "inspected requests, beside nginx", (*bench).requests},
	{"broker", "requests that get a credential, beside nginx and mitmproxy", (*bench).broker},
	{"compile", "a compile, beside the same with no audit and under strace", (*bench).compile},
	{"unpack", "unpacking a source tree, likewise", (*bench).unpack},
	{"disk", "a sandbox's writes beside another's flood, and beside a flood that is not bounded", (*bench).disk},
	{"workspace", "a large workspace in and its patch out, beside tar and diff", (*bench).workspace},
	{"crowd", "idle sandboxes' memory, and their cost to others", (*bench).crowd},
	{"vms", "idle VMs' memory", (*bench).vms},
	{"freed", "how much of the memory that a VM frees goes back to the host", (*bench).freed},
	{"report", "the memory and the page for a record of a million events", (*bench).report},
}

func main() {
	rounds := flag.Int("rounds", 0, "take the median of `N` rounds, and not of each row's usual number")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: bench [-rounds N] [ROW]...")
		for _, r := range rows {
			fmt.Fprintf(os.Stderr, "  %-10s%s\n", r.name, r.summary)
		}
		flag.PrintDefaults()
	}
	flag.Parse()
	if err := run(flag.Args(), *rounds); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// run fails if something cannot be measured, but not for a missed target.
func run(names []string, rounds int) error {
	chosen, err := choose(names)
	if err != nil {
		return err
	}
	if rounds < 0 {
		return errors.New("-rounds cannot be negative")
	}
	if err := testbed.Enter(); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()

	fmt.Printf("%d × %s, Linux %s\n", runtime.NumCPU(), processor(), firstWord("/proc/sys/kernel/osrelease"))
	var failed []string
	for _, r := range chosen {
		fmt.Printf("\n==> %s (load %s, other sandboxes %d)\n", r.name, firstWord("/proc/loadavg"), countSandboxes())
		err := measure(ctx, r, rounds)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			fmt.Println("FAILED:", err)
			failed = append(failed, r.name)
		}
	}
	if failed != nil {
		return errors.New("could not measure " + strings.Join(failed, ", "))
	}
	return nil
}

func choose(names []string) (chosen []row, err error) {
	if len(names) == 0 {
		return rows, nil
	}
	for _, name := range names {
		i := slices.IndexFunc(rows, func(r row) bool { return r.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no row named %q; -h lists them", name)
		}
		chosen = append(chosen, rows[i])
	}
	return chosen, nil
}

func measure(ctx context.Context, r row, rounds int) error {
	b, err := newBench(rounds)
	if err != nil {
		return err
	}
	err = r.measure(b, ctx)
	return errors.Join(err, b.close())
}

// countSandboxes matters because any that is running has the audit's probes attached.
func countSandboxes() int {
	processes, _ := testbed.Processes() // this is only a remark
	return len(slices.DeleteFunc(processes, func(p testbed.Process) bool { return supervised(p) == "" }))
}

func firstWord(path string) string {
	text, _ := os.ReadFile(path) // this is only a remark
	word, _, _ := strings.Cut(strings.TrimSpace(string(text)), " ")
	return word
}

func processor() string {
	text, _ := os.ReadFile("/proc/cpuinfo") // this is only a remark
	_, rest, _ := strings.Cut(string(text), "model name\t: ")
	name, _, _ := strings.Cut(rest, "\n")
	return name
}
