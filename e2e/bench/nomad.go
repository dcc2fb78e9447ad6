package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
)

const nodePolicy = `
profile "bench" {
  namespaces = ["default"]
  isolation  = ["namespace"]
  images     = [%q]
  egress {
    allow = [%q]
  }
}`

// trueJob is small enough that the node has room for over a hundred at once.
const trueJob = `
job %[1]q {
  type = "batch"
  parameterized {}
  group "true" {
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }
    ephemeral_disk {
      size = 10
    }
    task "true" {
      driver = %[1]q
      config {
        command = "/bin/true"
        %[2]s
      }
      logs {
        max_files     = 1
        max_file_size = 1
      }
      resources {
        cpu    = %[3]d
        memory = 128
      }
    }
  }
}`

func (b *bench) startNomad(ctx context.Context) (*cluster.Nomad, error) {
	c, err := cluster.Options{RawExec: true}.Start(ctx, map[string]string{"bench.hcl": fmt.Sprintf(nodePolicy, b.image, originName)})
	if err != nil {
		return nil, err
	}
	b.later(c.Close)
	return c.Nomad, nil
}

func (b *bench) dispatch(ctx context.Context) error {
	n, err := b.startNomad(ctx)
	if err != nil {
		return err
	}
	var contenders []contender
	for _, driver := range [][2]string{
		{"paddock", fmt.Sprintf("isolation = \"namespace\"\nimage = %q\negress {\nallow = [%q]\n}", b.image, originName)},
		{"raw_exec", ""},
	} {
		job, err := n.Submit(fmt.Sprintf(trueJob, driver[0], driver[1], cluster.CoreMHz), nil)
		if err != nil {
			return err
		}
		contenders = append(contenders, contender{driver[0], func(ctx context.Context) (float64, error) {
			start := time.Now()
			err := complete(ctx, n, job, 1)
			return millisecondsSince(start), err
		}})
	}
	return b.run(ctx, race{"Dispatch of true to a complete allocation", "ms", 15, target{most: 1.15}}, contenders...)
}

// batch includes starting and stopping the workers, and fetching every record.
func (b *bench) batch(ctx context.Context) error {
	const trials = 1000
	n, err := b.startNomad(ctx)
	if err != nil {
		return err
	}
	job, err := n.Submit(fmt.Sprintf(trueJob, "raw_exec", "", max(cluster.CoreMHz/trials, 1)), nil)
	if err != nil {
		return err
	}
	tasks := b.path("tasks.jsonl")
	if err := os.WriteFile(tasks, []byte(`{"id": "true", "command": ["/bin/true"]}`+"\n"), 0o600); err != nil {
		return err
	}
	rate := func(name string, work func(context.Context) error) contender {
		return contender{name, func(ctx context.Context) (float64, error) {
			start := time.Now()
			err := work(ctx)
			return trials / time.Since(start).Seconds(), err
		}}
	}
	return b.run(ctx, race{fmt.Sprintf("%d trials of true on Nomad", trials), "trials/s", 1, target{least: 3}},
		rate("paddock batch --nomad", func(ctx context.Context) error {
			out, err := os.MkdirTemp(b.dir, "out-")
			if err != nil {
				return err
			}
			_, err = output(ctx, "env", "NOMAD_ADDR="+n.Address(), b.paddock, "batch", "--nomad", "--tasks", tasks, "--out", out,
				"--repeat", fmt.Sprint(trials), "--parallel", fmt.Sprint(2*runtime.NumCPU()), "--cpus", "0.5", "--max-failures", "1",
				"--isolation", "namespace", "--image", b.image, "--allow", originName)
			return err
		}),
		rate("raw_exec, an allocation each", func(ctx context.Context) error { return complete(ctx, n, job, trials) }),
	)
}

// complete dispatches a job count times, and waits until the server has heard that every
// allocation has succeeded. Its queries block, so that no polling blurs the time of the last.
func complete(ctx context.Context, n *cluster.Nomad, job *cluster.Job, count int) error {
	ctx, cancel := context.WithTimeout(ctx, testbed.Scale(patience+time.Duration(count)*time.Second))
	defer cancel()
	pending := map[string]bool{}
	for range count {
		child, err := job.Dispatch(nil)
		if err != nil {
			return err
		}
		pending[child.ID] = true
	}
	query := (&nomad.QueryOptions{Params: map[string]string{"task_states": "false"}}).WithContext(ctx)
	for len(pending) > 0 {
		allocations, meta, err := n.Allocations().List(query)
		if err != nil {
			return err
		}
		query.WaitIndex = meta.LastIndex
		for _, alloc := range allocations {
			switch alloc.ClientStatus {
			case nomad.AllocClientStatusFailed:
				return fmt.Errorf("%s failed; the client's log ends:\n%s", alloc.JobID, strings.TrimSpace(n.Log()))
			case nomad.AllocClientStatusComplete:
				delete(pending, alloc.JobID)
			}
		}
		time.Sleep(time.Duration(len(pending)/10) * 10 * time.Millisecond) // listing many would take the node's CPU time
	}
	return nil
}
