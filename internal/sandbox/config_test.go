package sandbox

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// taskConfig has every field set.
func taskConfig() Config {
	endpoint := netip.MustParseAddrPort("127.0.0.1:4646")
	return Config{
		ID: "task", Role: Task, Lifetime: Detached, Labels: map[string]string{"nomad.job": "job", "paddock.name": "dev"},
		Plan:      plan.Plan{Command: []string{"agent"}, Env: map[string]string{"A": "a"}},
		RecordDir: "/record", SaveAs: &control.SnapshotRequest{Name: "saved"},
		Image: image.Image{Layers: []string{"layer"}}, From: &snapshot.Origin{Name: "base"}, Restore: "/memory", RestoredInputs: []string{"/input"},
		Pristine: &snapshot.Pristine{Image: image.Image{Layers: []string{"clean"}}, Machine: "/clean"},
		Copies:   []Copy{{From: "/local"}, {From: "/alloc", Shared: true}}, Files: map[string]string{"/etc/outside": "", "/work/inside": "", "relative": ""},
		Kept: &keptdisk.Contents{}, MoveName: "paused.move.1", Move: &snapshot.Move{},
		FilesDir: "/files", ExtraExcludedPaths: []string{"/withheld"}, UserIgnore: ".envrc", Evidence: "/earlier",
		Vault: vault.Config{Mount: "jwt"}, Network: "/netns", Ports: []Port{{Host: endpoint}}, Forbidden: []netip.AddrPort{endpoint},
		CPUSet: "1", SharedCPUs: "nomad/share", Payer: plan.Payer{Task: "task"}, HashOutput: true, Commit: "c",
		GroupPorts: []GroupPort{{Host: endpoint}}, Terminal: &process.Size{Rows: 1}, Permission: &plan.Permission{},
	}
}

func TestEveryFieldOfADerivedConfigIsAccountedFor(t *testing.T) {
	const inherited, dropped, replaced = "inherited", "dropped", "replaced"
	fates := map[string][2]string{ // in a set-up, and in a verifier
		"ID": {replaced, replaced}, "Role": {replaced, replaced}, "Lifetime": {replaced, replaced},
		"Labels": {replaced, dropped}, "Plan": {replaced, replaced}, "RecordDir": {replaced, replaced}, "SaveAs": {dropped, dropped},
		"Image": {inherited, replaced}, "From": {inherited, dropped}, "Restore": {inherited, replaced}, "Pristine": {inherited, dropped},
		"RestoredInputs": {inherited, inherited}, "Copies": {inherited, replaced}, "Files": {dropped, replaced}, "FilesDir": {inherited, inherited},
		"ExtraExcludedPaths": {replaced, replaced}, "UserIgnore": {inherited, inherited}, "Evidence": {dropped, replaced},
		"Vault": {inherited, inherited}, "Network": {inherited, inherited}, "Ports": {dropped, dropped}, "GroupPorts": {dropped, dropped}, "Terminal": {dropped, dropped},
		"Permission": {inherited, inherited}, "MoveName": {dropped, dropped}, "Move": {dropped, dropped},
		"Forbidden": {inherited, inherited}, "CPUSet": {inherited, inherited}, "SharedCPUs": {inherited, inherited},
		"Payer": {inherited, inherited}, "HashOutput": {inherited, inherited}, "Kept": {dropped, dropped}, "Commit": {inherited, inherited},
	}
	task := taskConfig()
	derived := []Config{task.ForSetup(), task.ForVerifier(plan.Verifier{}, "/work", "/evidence", "/record/verifier")}
	for field, original := range reflect.ValueOf(task).Fields() {
		want, known := fates[field.Name]
		if !known || original.IsZero() {
			t.Errorf("decide whether set-ups and verifiers inherit Config.%s, and add it here and to taskConfig", field.Name)
			continue
		}
		for i, config := range derived {
			got, value := replaced, reflect.ValueOf(config).FieldByIndex(field.Index)
			if value.IsZero() {
				got = dropped
			} else if reflect.DeepEqual(value.Interface(), original.Interface()) {
				got = inherited
			}
			if got != want[i] {
				t.Errorf("in a %s, %s is %s, want %s", config.Role, field.Name, got, want[i])
			}
		}
	}
	if !reflect.DeepEqual(task, taskConfig()) {
		t.Errorf("the task's own config became %+v", task)
	}
}

func TestLifetimeIsStoredAsFlags(t *testing.T) {
	type flags struct{ Detach, Unattended bool }
	for lifetime, want := range map[Lifetime]flags{Attached: {}, Detached: {Detach: true}, Unattended: {true, true}} {
		stored, err := json.Marshal(Manifest{Config: Config{Role: Probe, Lifetime: lifetime}})
		if err != nil {
			t.Fatal(err)
		}
		var got flags
		if err := json.Unmarshal(stored, &got); err != nil || got != want {
			t.Errorf("%s is stored as %+v (%v)", lifetime, got, err)
		}
		var read Manifest
		if err := json.Unmarshal(stored, &read); err != nil || read.Lifetime != lifetime || read.Role != Probe {
			t.Errorf("a probe that is %s is read as a %s that is %s (%v)", lifetime, read.Role, read.Lifetime, err)
		}
	}
}

func TestAStateWithoutARoleGetsOne(t *testing.T) {
	for stored, want := range map[string]Role{
		`{"id": "a"}`: Task, `{"evidence": "/e"}`: Verifier, `{"labels": {"paddock.setup_for": "a"}}`: Setup, `{"id": "doctor-A"}`: Probe,
	} {
		var read Manifest
		if err := json.Unmarshal([]byte(stored), &read); err != nil || read.Role != want {
			t.Errorf("%s has the role %q (%v), want %q", stored, read.Role, err, want)
		}
	}
}

func TestSpawnNeedsARoleAndALifetime(t *testing.T) {
	for want, config := range map[string]Config{
		"not a role":               {ID: "a", Lifetime: Attached},
		"not a lifetime":           {ID: "a", Role: Task},
		"directory for its record": {ID: "a", Role: Task, Lifetime: Unattended},
	} {
		_, err := Host{StateDir: t.TempDir()}.Spawn(t.Context(), config, Stdio{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
