//go:build e2e

package snapshot_test

import (
	"context"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/client"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func shell(t *testing.T, box *client.Sandbox, text string) string {
	t.Helper()
	var output local.Buffer
	guest, err := box.Guest(t.Context())
	must(t, err)
	_, err = guest.Run(t.Context(), interact.Command{Argv: []string{"sh", "-c", text}}, process.IO{Stdout: &output, Stderr: &output})
	must(t, err)
	return output.String()
}

// original is the script of a sandbox to fork.
const original = "echo before > /file; sleep 601 & echo up; wait"

// exerciseForks drives a sandbox that runs original, and has COLOUR=green and web.test.
func exerciseForks(t *testing.T, f *client.Client, box *client.Sandbox, isolation plan.Isolation, cli func(words string) *command) {
	t.Helper()
	name := unique()
	var forks []*client.Sandbox
	for _, info := range decode[[]client.Info](t, cli("fork --json --count 2 --name "+name+" "+box.ID).want(0)) {
		forks = append(forks, f.Sandbox(info))
	}
	for _, fork := range forks {
		defer func() { must(t, fork.Remove(context.WithoutCancel(t.Context()))) }()
	}
	if len(forks) != 2 || forks[0].Name != name+"-1" || forks[0].ID == box.ID || forks[1].Node != box.Node {
		t.Fatalf("the forks of %+v are %+v", box, forks)
	}
	processes := "1\n"
	if isolation == plan.Namespace {
		processes = "0\n"
	}
	shell(t, forks[0], "echo first >> /file")
	wantSame(t, shell(t, forks[1], "cat /file; echo $COLOUR; ps | grep -c 'slee[p] 601$'"), "before\ngreen\n"+processes)
	wantText(t, shell(t, forks[1], "cat /run/paddock/policy.md"), "web.test")
	wantSame(t, shell(t, box, "cat /file"), "before\n")

	wantStatus := func(want control.Status) {
		t.Helper()
		if d, err := forks[0].Describe(t.Context()); err != nil || d.Status != want {
			t.Errorf("it is %s (%v), not %s", d.Status, err, want)
		}
	}
	cli("pause " + forks[0].Name).want(0)
	wantStatus(control.Paused)
	cli("resume " + forks[0].Name).want(0)
	wantStatus(control.Running)
	wantSame(t, shell(t, forks[0], "cat /file"), "before\nfirst\n")
	cli("reset " + forks[0].Name).want(0)
	wantSame(t, shell(t, forks[0], "cat /file"), "before\n")

	cli("fork --name "+forks[0].Name+" "+box.ID).want(2, "name is taken")
	cli("pause absent").want(2, "absent")
	if all := cli("snapshot ls --all --through " + box.ID).want(0); strings.Contains(all, plan.ForkPrefix) {
		t.Errorf("a fork point was left:\n%s", all)
	}
}

func TestForkPauseResumeAndReset(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := local.Command(t, isolation, busybox(t), script(original, "--env", "COLOUR=green", "--allow", "web.test")...).Start().Await("up")
		f := localclient.New(local.Host(), "")
		defer f.Close()
		box, err := f.Find(t.Context(), "", run.Sandbox().ID())
		must(t, err)
		exerciseForks(t, f, box, isolation, func(words string) *command { return paddock(t, words) })

		name := unique()
		paddock(t, "snapshot save", box.ID, name).want(0)
		must(t, box.Stop(t.Context(), 0))
		run.Wait()
		if isolation != plan.Namespace {
			// Its limits come with it, and others are refused.
			paddock(t, "run --snapshot "+name, "--", "pidof", "sleep").want(0)
			paddock(t, "run --memory 300MiB --snapshot "+name, "--", "true").want(125, "memory")
			paddock(t, "run --isolation namespace --snapshot "+name, "--", "true").want(125, "cannot restore", "--disk-only")
		}
		wantSame(t, paddock(t, "run", script("cat /file; ! pidof sleep", "--snapshot", name, "--disk-only", "--isolation", "namespace")...).want(0), "before\n")
	})
}
