package sandbox

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func namespaceTask(word string) Manifest {
	return Manifest{Config: Config{
		ID: word, Role: Task, Lifetime: Attached, Labels: map[string]string{word: word}, RecordDir: word, Files: map[string]string{word: word},
		Plan: plan.Plan{
			Isolation: plan.Namespace, Profile: word, User: word, Command: []string{word}, Env: map[string]string{word: word},
			Limits: plan.Limits{Memory: plan.GiB, Disk: plan.GiB, Pids: 64}, Storage: plan.Storage{Namespace: word},
		},
		Image: image.Image{Digest: "sha256:a", Layers: []string{"layer"}, Config: image.Config{Env: []string{word}}},
	}}
}

func TestAnOutlineHasNothingOfItsTask(t *testing.T) {
	outline := namespaceTask("secret").outline()
	sent, err := json.Marshal(outline)
	if err != nil || strings.Contains(string(sent), "secret") {
		t.Errorf("a spare is sent %s (%v)", sent, err)
	}
	if !outline.HasMachine() || !outline.equals(namespaceTask("other").outline()) {
		t.Errorf("two tasks of one image and size cannot have the same spare: %+v", outline)
	}
}

func TestASpareFitsNothingThatItWouldHaveBeenPreparedOtherwiseFor(t *testing.T) {
	original := namespaceTask("a").outline()
	for name, change := range map[string]func(*Manifest){
		"state directory": func(m *Manifest) { m.Host.StateDir = "/other" },
		"lifetime":        func(m *Manifest) { m.Lifetime = Detached },
		"isolation":       func(m *Manifest) { m.Plan.Isolation = plan.QEMU },
		"audit":           func(m *Manifest) { m.Plan.Audit.Level = plan.AuditFull },
		"memory":          func(m *Manifest) { m.Plan.Limits.Memory++ },
		"disk":            func(m *Manifest) { m.Plan.Limits.Disk++ },
		"pids":            func(m *Manifest) { m.Plan.Limits.Pids++ },
		"cores":           func(m *Manifest) { m.CPUSet = "1" },
		"network":         func(m *Manifest) { m.Network = "/netns" },
		"image":           func(m *Manifest) { m.Image.Digest = "sha256:b" },
		"image mount":     func(m *Manifest) { m.Image.Mounts = []image.Mount{{Path: "/tools"}} },
		"snapshot":        func(m *Manifest) { m.From = &snapshot.Origin{Digest: "b"} },
		"volume":          func(m *Manifest) { m.Plan.Storage.NamedVolumes = []plan.NamedVolume{{Name: "cache"}} },
		"kept disk":       func(m *Manifest) { m.Kept = new(keptdisk.Contents) },
	} {
		changed := namespaceTask("a")
		change(&changed)
		if changed.outline().equals(original) {
			t.Errorf("a task with another %s would get the same spare", name)
		}
	}
}
