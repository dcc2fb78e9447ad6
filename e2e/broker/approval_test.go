//go:build e2e

package broker_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const release = `curl -sS -d '{"tag_name": "v1"}' https://api.test/repos/acme/app/releases?draft=no`

// paddock runs the command line as an approver or operator would.
func paddock(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), testbed.Paddock(t), args...)
	cmd.Env = append(os.Environ(), "NOMAD_ADDR="+shared.Nomad.Address(), "VAULT_ADDR="+shared.Vault.Address(), "VAULT_TOKEN="+shared.Vault.Token())
	return cmd
}

// An approver has the arguments that reach one sandbox.
type approver struct {
	t      *testing.T
	target []string
}

func (a approver) run(command string, args ...string) string {
	out, _ := paddock(a.t, append(append([]string{command}, a.target...), args...)...).CombinedOutput() // which says how it went
	return string(out)
}

// next waits for a request, and returns its ID.
func (a approver) next() (id string) {
	a.t.Helper()
	eventually(a.t, func() error {
		shown := a.run("approve")
		id, _, _ = strings.Cut(shown, " ")
		return lacking(shown, "POST https://api.test/repos/acme/app/releases?draft=no", `| {"tag_name": "v1"}`, "for alice")
	})
	return id
}

func TestApprovalOnACluster(t *testing.T) {
	begin(t)
	serveAPI(t).issue(t, "team-a/team", "team")
	k := job{namespace: "team-a", credentials: "releases", script: strings.Join([]string{ask, release, release, ask + "x -XDELETE"}, "; ")}.place(t)
	var announced []string
	_, err := k.Await(t.Context(), func(s cluster.State) bool {
		announced = regexp.MustCompile(`Approval (\w+) for POST .*: paddock approve (.*)`).FindStringSubmatch(s.String())
		return announced != nil
	})
	must(t, err)
	a := approver{t, strings.Fields(announced[2])}

	first := a.next()
	if first != announced[1] {
		t.Errorf("%s was announced, and %s is waiting", announced[1], first)
	}
	wantText(t, a.run("approve", "--json"), `[{"id":"`+first+`",`, `"methods":["POST"]`)
	wantText(t, a.run("approve", first), "must be signed")
	wantText(t, a.run("approve", first, "--key", keys+"mallory"), "not signed by an approver", "alice")
	wantText(t, a.run("approve", first, "--key", keys+"alice"), "Approved POST")

	// The same request again needs a decision of its own.
	a.target = []string{"--nomad", k.Alloc.ID[:7]}
	second := a.next()
	wantText(t, a.run("approve", first, "--key", keys+"alice"), "may have been decided")
	wantText(t, a.run("deny", second, "--key", keys+"alice"), "Denied POST")

	out := k.output()
	wantText(t, out, "alice denied it", "nobody decided within 1s")
	if strings.Count(out, "hello team") != 2 {
		t.Errorf("want the unmarked request and the approved one to get through:\n%s", out)
	}
	var verdicts []string
	for _, e := range k.events(record.TypeApproval) {
		verdicts = append(verdicts, strings.NewReplacer(first, "first", second, "second").Replace(e.Approval+" "+e.Verdict+" "+e.Approver))
	}
	wantText(t, strings.Join(verdicts, "|"), "first  |first allow alice|second  |second deny alice|")
	if strings.Contains(string(filesUnder(t, k.Records()[0])), `"body"`) {
		t.Error("a body was recorded")
	}
}

// Without Nomad, the caller's token reads and leases, and an SSH agent signs.
func TestApprovalAndLeasesWithoutNomad(t *testing.T) {
	begin(t)
	serveAPI(t).issue(t, "mine", "caller")
	queue := serveQueue(t, "1h")
	dir := t.TempDir()
	rules := strings.ReplaceAll(read(t, shared.Nomad.Policy, "tests.hcl"), "secret/{namespace}/team", "secret/mine")
	must(t, os.WriteFile(filepath.Join(dir, "policy.hcl"), []byte(rules), 0o600))

	var out local.Buffer
	run := paddock(t, "run", "--state-dir", shared.Nomad.StateDir, "--policy", filepath.Join(dir, "policy.hcl"), "--upstream-ca", testbed.CAFile,
		"--isolation", string(anyIsolation(t)), "--image", curlImage(t), "--credential", "releases", "--credential", "queue",
		"--", "sh", "-c", release+"; curl -sS https://queue.test/")
	run.Stdout, run.Stderr = &out, &out
	must(t, run.Start())
	var announced []string
	eventually(t, func() error {
		announced = regexp.MustCompile(`paddock approve (\S+)\n`).FindStringSubmatch(out.String())
		if announced == nil {
			return errors.New("nothing was announced in: " + out.String())
		}
		return nil
	})
	id := approver{t, []string{"--state-dir", shared.Nomad.StateDir, announced[1]}}.next()
	onHost(t, "ssh-agent", "sh", "-ec", `ssh-add -q "$1"; "$0" approve --key "$1.pub" --state-dir "$2" "$3" "$4"`,
		testbed.Paddock(t), keys+"alice", shared.Nomad.StateDir, announced[1], id)

	must(t, run.Wait())
	wantText(t, out.String(), "hello caller", "welcome")
	queue.wantNothingLeft(t)
}
