//go:build e2e

// Package node_test sets up nodes, and checks what they say of their health.
package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func startCluster(t *testing.T, options cluster.Options, policyFiles map[string]string) *cluster.Cluster {
	t.Helper()
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	c, err := options.Start(t.Context(), policyFiles)
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", c.Nomad.Log())
		}
		must(t, c.Close())
	})
	return c
}

// submit starts a job of one shell script.
func submit(t *testing.T, n *cluster.Nomad, id, image, script string) *cluster.Job {
	t.Helper()
	job, err := n.Submit(fmt.Sprintf(`
		job %q {
		  type = "batch"
		  group "group" {
		    restart { attempts = 0 }
		    reschedule { attempts = 0 }
		    task "task" {
		      driver = "paddock"
		      config {
		        image   = %q
		        command = "sh"
		        args    = ["-c", %q]
		        limits { disk = "64MiB" }
		      }
		      resources {
		        cpu    = %d
		        memory = 384
		      }
		    }
		  }
		}`, id, image, script, cluster.CoreMHz/2), nil)
	must(t, err)
	return job
}

func wantOutput(t *testing.T, job *cluster.Job, want string) {
	t.Helper()
	tasks, err := job.Tasks(t.Context(), 1)
	must(t, err)
	ending, err := tasks[0].Wait(t.Context())
	must(t, err)
	if ending.Stdout != want {
		t.Errorf("the task printed %q, want %q: %v", ending.Stdout, want, ending)
	}
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
}
