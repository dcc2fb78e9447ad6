package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A census is what was measured with some number of idle sandboxes running.
type census struct {
	calls, walk, start, used series
	parts                    breakdown
}

// crowd raises the number of idle sandboxes from none to 200 and back in each round.
func (b *bench) crowd(ctx context.Context) error {
	s, err := b.serve(ctx, plan.Namespace)
	if err != nil {
		return err
	}
	var (
		// One does nothing but the cheapest system calls, and the other has work for each to do.
		calls = toExit("dd", "dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=1000000")
		walk  = toExit("du", "du", "-s", "/usr/include", "/usr/share")
		start = toExit("paddock run", b.sandboxed(plan.Namespace, "--", "true")...)
	)
	at := map[int]*census{}
	for range cmp.Or(b.rounds, 3) {
		var empty usage
		for _, count := range []int{0, 20, 100, 200} {
			if at[count] == nil {
				name := fmt.Sprintf("with %d running", count)
				at[count] = &census{series{name: name}, series{name: name}, series{name: name}, series{name: name}, newBreakdown("agent and keeper")}
			}
			c := at[count]
			now, err := s.settle(ctx, count)
			if err != nil {
				return err
			}
			if count == 0 {
				empty = now
			} else {
				c.used.samples = append(c.used.samples, (now.used-empty.used)/float64(count))
				err = c.parts.add(b, count, now.kernel-empty.kernel)
			}
			if err == nil && (count == 0 || count == 200) {
				err = cmp.Or(c.calls.take(ctx, calls, 7), c.walk.take(ctx, walk, 7))
			}
			if err == nil && (count == 20 || count == 200) {
				err = c.start.take(ctx, start, 15)
			}
			if err != nil {
				return err
			}
		}
	}
	race{title: "Outside any sandbox, dd copying a million single bytes", unit: "ms", target: target{most: 1.3}}.report(at[200].calls, at[0].calls)
	race{title: "Outside any sandbox, du of cached directories", unit: "ms", target: target{most: 1.3}}.report(at[200].walk, at[0].walk)
	at[100].parts.report("Memory of each of 100 idle namespace sandboxes")
	race{title: "paddock run of true", unit: "ms"}.report(at[200].start, at[20].start)
	race{title: "Host memory used for each idle sandbox", unit: "MiB"}.report(at[200].used, at[20].used)
	return nil
}

// vms runs 100 idle VMs, or as many as have room.
func (b *bench) vms(ctx context.Context) error {
	const roomForEach = 192 // MiB; a guest is given only the memory that it touches
	return b.eachVMM(func(v vmm) error {
		s, err := b.serve(ctx, v.isolation, vmFlags()...)
		if err != nil {
			return err
		}
		empty, err := s.settle(ctx, 0)
		if err != nil {
			return err
		}
		count := max(1, min(100, int(empty.available)/roomForEach))
		full, err := s.settle(ctx, count)
		if err != nil {
			return err
		}
		parts := newBreakdown("VMM, with its guest")
		if err := parts.add(b, count, full.kernel-empty.kernel); err != nil {
			return err
		}
		parts.report(fmt.Sprintf("Memory of each of %d idle VMs of %s: %s", count, vmMemory, v.title))
		return s.fill(ctx, 0)
	})
}

// settle brings the number of sandboxes to count, and reads the host's memory once they
// are idle and the kernel has freed what is left of others.
func (s *server) settle(ctx context.Context, count int) (usage, error) {
	if err := s.fill(ctx, count); err != nil {
		return usage{}, err
	}
	select {
	case <-time.After(5 * time.Second):
		return readUsage()
	case <-ctx.Done():
		return usage{}, context.Cause(ctx)
	}
}

// take adds n samples, after one that is not counted.
func (s *series) take(ctx context.Context, c contender, n int) error {
	for i := range 1 + n {
		sample, err := c.try(ctx)
		if err != nil {
			return err
		}
		if i > 0 {
			s.samples = append(s.samples, sample)
		}
	}
	return nil
}
