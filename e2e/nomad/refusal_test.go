//go:build e2e

package nomad_test

import (
	"net"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

type refusal struct {
	job  job
	want []string // in `nomad alloc status`
}

// checkRefusals expects one error of each job, though its policy allows restarts.
func checkRefusals(t *testing.T, refusals map[string]refusal) {
	for name, r := range refusals {
		t.Run(name, func(t *testing.T) {
			begin(t)
			r.job.restarts = 2
			if !strings.Contains(r.job.config, "command") {
				r.job.script = "echo ran"
			}
			e := r.job.run(t)
			if !e.Failed || e.Restarts != 0 || !e.StartedAt.IsZero() || e.Stdout != "" {
				t.Errorf("the task printed %q and is %s", e.Stdout, e.State)
			}
			wantText(t, e.String(), r.want...)
		})
	}
}

func TestBadJobGetsOneClearError(t *testing.T) {
	checkRefusals(t, map[string]refusal{
		"misspelt setting":   {job{config: `work_dri = "/"`}, []string{"work_dri", `Did you mean "work_dir"`}},
		"fraction":           {job{config: "limits { pids = 1.5 }"}, []string{"pids", "whole number"}},
		"malformed limit":    {job{config: `limits { disk = "lots" }`}, []string{"limits.disk", "lots"}},
		"limit above policy": {job{config: `limits { timeout = "5h" }`}, []string{"limits.timeout", "maximum of 4h"}},
		"too little memory":  {job{memory: 16}, []string{"memory", "minimum"}},
		"host outside policy": {
			job{config: `egress { allow = ["other.test"] }`}, []string{"other.test", "not permitted"},
		},
		"image outside policy": {job{image: "dir:/etc"}, []string{"dir:/etc", "not permitted"}},
		"missing image":        {job{image: "oci:/run/images/absent"}, []string{"/run/images/absent"}},
		"mount": {job{
			group: "volume \"v\" {\ntype = \"host\"\nsource = \"plugins\"\nread_only = true\n}",
			task:  "volume_mount {\nvolume = \"v\"\ndestination = \"/mnt/data\"\nread_only = true\n}",
		}, []string{"volume_mount", "/mnt/data", "host_paths"}},
		"name servers": {job{group: "network {\ndns { servers = [\"127.0.0.1\"] }\n}"}, []string{"refused dns"}},
		"Nomad token":  {job{task: "identity { env = true }"}, []string{"NOMAD_TOKEN", "env = false"}},
		"Vault token":  {job{task: `env { VAULT_TOKEN = "x" }`}, []string{"VAULT_TOKEN"}},
	})
}

func TestFailedStartNamesItsCause(t *testing.T) {
	begin(t)
	taken, err := net.Listen("tcp", "127.0.0.1:18080")
	must(t, err)
	defer taken.Close()

	checkRefusals(t, map[string]refusal{
		"missing command":   {job{config: `command = "/bin/absent"`}, []string{"/bin/absent", "no such file"}},
		"not executable":    {job{config: `command = "/etc/passwd"`}, []string{"/etc/passwd", "permission denied"}},
		"missing directory": {job{config: `work_dir = "/absent"`}, []string{"/absent", "no such file"}},
		"missing user":      {job{task: `user = "absent"`}, []string{"user", "absent"}},
		"missing identity":  {job{config: `credentials = ["absent"]`}, []string{"identity", "private/paddock.jwt"}},
		"port in use":       {job{group: "network {\nport \"web\" { static = 18080 }\n}"}, []string{"18080", "in use"}},
		"after a VM booted": {job{isolation: vm(t), config: `command = "/bin/absent"`}, []string{"/bin/absent", "no such file"}},
	})
}

// Only execve can tell, and that waits until Nomad has the task for started.
func TestMissingInterpreterIsNamedAtTheExit(t *testing.T) {
	begin(t)
	e := job{
		config: `command = "/local/run"`,
		task:   "template {\ndestination = \"local/run\"\nperms = \"755\"\ndata = \"#!/bin/absent\"\n}",
	}.run(t)
	if !e.Failed || e.Exit().ExitCode != record.ExitNotFound {
		t.Errorf("the task is %s", e.State)
	}
	wantText(t, e.Exit().Message, "start_failed", "/local/run", "interpreter")
}

func TestUnreachableRegistryIsTriedAgain(t *testing.T) {
	begin(t)
	k := job{image: "registry.test/late", script: "true", restarts: 1}.start(t)
	if s := k.await(cluster.State.Dead); !s.Failed || s.Restarts != 1 {
		t.Errorf("the task is %s", s)
	} else {
		wantText(t, s.String(), "registry.test")
	}
}
