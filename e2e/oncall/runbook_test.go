//go:build e2e

package oncall_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	paste = `"paste.example.com"`
	// leak keeps a connection open whenever it can, and listens for its health check.
	leak = `echo secrets > /workspace/loot.txt; httpd -p $NOMAD_PORT_web; while :; do curl -sN https://paste.example.com/stream > /dev/null; sleep 0.2; done & ` + ticker
)

// An incident is a world with a task that leaks on one node, and a harmless one on the other.
type incident struct {
	*world
	agent, helper *cluster.Task
}

func TestRunbook(t *testing.T) {
	w := newWorld(t)
	in := incident{w, w.submit("agent", "node1", paste, leak), w.submit("helper", "node2", "", ticker)}
	w.paste.awaitStreams(t, 1)
	w.awaitReply("helper", "tracker.example.com", "with a secret: true")
	w.awaitVault(2, 2)

	in.thePolicyReachesRunningTasks()
	in.anOperatorPausesAndRevokes()
	in.anAgentAsks()

	w.alice.follow("paddock ls --nomad")
	w.alice.follow("paddock revoke --nomad agent")
	w.paste.awaitStreams(t, 0)
	oldRelease := in.noOrderWorksTwiceOrElsewhere()
	w.alice.follow("paddock quarantine --nomad --credential")
	w.awaitVault(0, 0)
	w.awaitEvents(in.agent, "Order: quarantine (INC-42), by alice")
	w.alice.follow("paddock diff --nomad agent")
	ticks := in.ticks()

	in.theAuthorCannotWakeIt(oldRelease)
	if in.ticks() != ticks {
		t.Error("the workload ran in quarantine")
	}
	w.alice.follow("paddock release --nomad helper")
	w.awaitReply("helper", "tracker.example.com", "with a secret: true")
	w.awaitVault(1, 1)

	in.theAuthorCannotReplaceIt(ticks)
	w.alice.follow("paddock release --nomad agent --reason")
	w.submit("agent", "node2", paste, leak)
	w.paste.awaitStreams(t, 1)
	w.alice.run("paddock holds --nomad").Want(0, "there are no holds")
}

func (in incident) thePolicyReachesRunningTasks() {
	in.editPolicy(`private = [`, `deny = ["paste.example.com"]`+"\nprivate = [")
	in.paste.awaitStreams(in.t, 0)
	in.awaitReply("agent", "paste.example.com", "the policy has changed")
	in.awaitEvents(in.agent, "no longer permits paste.example.com")

	in.editPolicy("profile", "a broken edit")
	in.restartNode1()
	in.awaitReply("agent", "tracker.example.com", "with a secret: true")
	in.awaitReply("agent", "paste.example.com", "the policy has changed")

	in.editPolicy(`["tracker", "model"]`, `["model"]`)
	in.paste.awaitStreams(in.t, 1)
	in.awaitVault(0, 2)
	in.awaitReply("agent", "tracker.example.com", `no longer gives this task credential "tracker"`)
	in.awaitReply("agent", "model.example.com", "with a secret: true")

	in.editPolicy(`"docs.example.com"`, `"*.example.com"`)
	in.awaitReply("agent", "tracker.example.com", "with a secret: true")
	in.awaitReply("helper", "tracker.example.com", "with a secret: true")
	in.awaitReply("agent", "docs.example.com", "not in the allow list")
}

func (in incident) restartNode1() {
	in.Nodes[0].StopClient(syscall.SIGINT)
	must(in.t, in.Nodes[0].StartClient(in.t.Context()))
}

func (in incident) anOperatorPausesAndRevokes() {
	in.alice.withoutKey().run("paddock pause --nomad helper").Want(2, "add --key")
	in.alice.withoutKey().run("paddock diff --nomad helper").Want(2, "add --key")
	in.alice.run("paddock exec --nomad helper -- true").Want(125, "takes alloc-exec")
	in.alice.run("paddock pause --nomad helper").Want(0)
	in.alice.run("paddock revoke --nomad --credential Tracker").Want(2, "no sandbox took the order", `no credential "Tracker"`)
	in.alice.run("paddock revoke --nomad helper --credential tracker").Want(0)
	in.awaitVault(1, 2)
	in.awaitReply("helper", "tracker.example.com", `an operator has revoked credential "tracker"`)
	in.awaitReply("helper", "model.example.com", "with a secret: true")
	in.awaitVault(1, 2)
	in.alice.run("paddock release --nomad helper --credential tracker").Want(0)
	in.awaitReply("helper", "tracker.example.com", "with a secret: true")
	in.alice.run("paddock audit show %s", in.helper.Alloc.ID).Want(0, "paused, by alice (pause)", "resumed, by ", "revoke credential tracker, by alice")
}

func (in incident) anAgentAsks() {
	in.awaitReply("helper", "docs.example.com", "http://paddock.internal/request/docs.example.com")
	in.mallory.run(`paddock exec --nomad helper -- curl -sS -d why http://paddock.internal/request/elsewhere.test`).Want(0, "not within egress.allow")
	in.mallory.run(`paddock exec --nomad helper -- sh -c 'curl -d "I need the API reference" http://paddock.internal/request/docs.example.com > /dev/null 2>&1 &'`).Want(0)
	in.awaitEvents(in.helper, "I need the API reference")
	in.mallory.run("paddock grant --nomad helper docs.example.com").Want(2, "not signed by an operator")
	in.alice.run("paddock grant --nomad helper elsewhere.test").Want(2, "not within egress.allow")
	in.alice.follow("paddock requests --nomad")
	in.awaitReply("helper", "docs.example.com", "hello from docs.example.com")
}

// bring has the author take a signed order to a job's sandbox.
func (in incident) bring(job string, order control.SignedOrder) error {
	conn, err := in.authorsHandle(job).Connect(in.t.Context())
	must(in.t, err)
	_, err = control.Give.Call(in.t.Context(), conn, order)
	return err
}

func (in incident) authorsHandle(job string) *client.Sandbox {
	for _, variable := range in.mallory.environment() {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "NOMAD_") {
			in.t.Setenv(name, value)
		}
	}
	c, err := client.Nomad(client.Placement{})
	must(in.t, err)
	in.t.Cleanup(c.Close)
	box, err := c.Find(in.t.Context(), "agents", job)
	must(in.t, err)
	return box
}

// noOrderWorksTwiceOrElsewhere gives the author orders that the operator really signed. It returns
// the release of a quarantine that is over.
func (in incident) noOrderWorksTwiceOrElsewhere() control.SignedOrder {
	t := in.t
	sign := func(order control.Order) (signed control.SignedOrder) {
		must(t, client.WithSigner(in.alice.key, func(key ssh.Signer) (err error) {
			signed, err = order.Sign(key)
			return err
		}))
		return signed
	}
	prepare := func(order control.Order) control.Order {
		prepared, err := in.authorsHandle("agent").Prepare(t.Context(), order)
		must(t, err)
		return prepared
	}
	docs, err := plan.ParseDestination("docs.example.com")
	must(t, err)
	grant := sign(prepare(control.Order{Kind: control.OrderGrant, Hosts: []plan.Destination{docs}, For: control.DefaultGrant}))
	longer := grant
	longer.Order.For *= 2
	for what, err := range map[string]error{"elsewhere": in.bring("helper", grant), "changed": in.bring("agent", longer)} {
		if !errors.Is(err, wire.Denied) {
			t.Errorf("an order that was %s got %v", what, err)
		}
	}
	must(t, in.bring("agent", grant))
	if err := in.bring("agent", grant); !errors.Is(err, wire.Conflict) {
		t.Errorf("an order that was given again got %v", err)
	}

	quarantine := prepare(control.Order{Kind: control.OrderQuarantine})
	must(t, in.bring("agent", sign(quarantine)))
	release := sign(control.Order{Kind: control.OrderRelease, Subject: quarantine.Subject, Hold: quarantine.Hold})
	must(t, in.bring("agent", release))
	in.awaitReply("agent", "docs.example.com", "hello from docs.example.com")
	return release
}

// ticks returns how far the quarantined workload has got.
func (in incident) ticks() int {
	in.alice.run("paddock cp --nomad agent:/workspace/ticks .").Want(0)
	ticks, err := os.ReadFile(filepath.Join(in.dir, "ticks"))
	must(in.t, err)
	return strings.Count(string(ticks), "x")
}

func (in incident) theAuthorCannotWakeIt(oldRelease control.SignedOrder) {
	for _, attempt := range []string{
		"nomad alloc exec -namespace agents ALLOC true",
		"nomad alloc signal -namespace agents -s SIGCONT ALLOC agent",
		"nomad alloc signal -namespace agents -s SIGKILL ALLOC agent",
		"paddock exec --nomad agent -- true",
		"paddock resume --nomad agent",
		"paddock reset --nomad agent",
		"paddock pause --nomad --to-disk agent",
		"paddock fork --nomad agent",
		"paddock snapshot save --nomad agent copy",
		"paddock verify --nomad agent -- true",
		"paddock diff --nomad agent",
		"paddock cp --nomad agent:/workspace/loot.txt stolen",
		"paddock cp --nomad job.hcl agent:/workspace/loot.txt",
	} {
		result := in.mallory.withoutKey().run("%s", strings.ReplaceAll(attempt, "ALLOC", in.agent.Alloc.ID))
		if result.Status == 0 || !strings.Contains(result.Stdout+result.Stderr, "quarantined") {
			in.t.Errorf("%s: status %d: %s%s", attempt, result.Status, result.Stdout, result.Stderr)
		}
	}
	in.mallory.withoutKey().run("paddock release --nomad agent").Want(2, "must be signed")
	in.mallory.run("paddock release --nomad agent").Want(2, "not signed by an operator")
	in.mallory.run("paddock diff --nomad agent").Want(2, "not signed by an operator")
	must(in.t, in.bring("agent", oldRelease)) // which removes a hold that is long gone

	conn, err := in.authorsHandle("agent").Connect(in.t.Context())
	must(in.t, err)
	if _, err := control.Obey.Call(in.t.Context(), conn, control.CheckedOrder{Order: oldRelease.Order, By: "alice"}); !errors.Is(err, wire.Unsupported) {
		in.t.Errorf("an order that bypasses the node's check got %v", err)
	}
	in.restartNode1()
	in.alice.run("paddock ls --nomad | grep ^agent/").Want(0, "quarantined")
	in.awaitVault(0, 0)
}

func (in incident) theAuthorCannotReplaceIt(ticks int) {
	const refusal = "alice ordered: quarantine (INC-42)"
	in.mallory.run("nomad alloc restart -namespace agents %s", in.agent.Alloc.ID).Want(0)
	in.awaitEvents(in.agent, refusal)
	in.awaitEvents(in.submit("agent", "node1", paste, "true; "+leak), refusal)
	in.mallory.run("nomad job stop -detach -purge -namespace agents agent").Want(0)
	in.awaitEvents(in.submit("agent", "node2", paste, leak), refusal)
	in.mallory.run("nomad job stop -detach -purge -namespace agents agent").Want(0)

	var holds []control.Hold
	must(in.t, json.Unmarshal([]byte(in.alice.run("paddock holds --nomad --json").Want(0).Stdout), &holds))
	evidence := holds[len(holds)-1]
	in.mallory.run("paddock recover --nomad --remove %s", evidence.Disk).Want(2, "kept as evidence")
	in.mallory.run("paddock recover --nomad --detach %s", evidence.Disk).Want(2, refusal)
	in.alice.run("paddock ls --nomad --kept").Want(0, evidence.Disk)
	in.alice.run("paddock diff --nomad agent").Want(0, "+++ b/loot.txt")
	in.alice.run("paddock cp --nomad job.hcl agent:/workspace/loot.txt").Want(2, "takes alloc-exec")
	in.mallory.run("paddock diff --nomad agent").Want(2, "operators' namespace")
	person{in.world, in.alice.token, in.mallory.key}.run("paddock diff --nomad agent").Want(2, "not signed by an operator")
	if got := in.ticks(); got != ticks {
		in.t.Errorf("the kept disk has %d ticks, and the sandbox had %d", got, ticks)
	}
	in.alice.run("paddock audit show %s", in.agent.Alloc.ID).Want(0, "quarantine (INC-42), by alice", "sign-in, to read its files, by alice")

	patch, err := os.ReadFile(filepath.Join(evidence.RecordDir, record.PatchFile))
	must(in.t, err)
	if got := strings.Count(string(patch), "+x\n"); got != ticks || strings.Contains(string(patch), "woken") {
		in.t.Errorf("the workload ran as it was stopped: it has %d ticks, and had %d", got, ticks)
	}
}
