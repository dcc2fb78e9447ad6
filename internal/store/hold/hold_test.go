package hold

import (
	"errors"
	"os"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func quarantine(id string) control.Hold {
	subject := control.Subject{Sandbox: "a", Namespace: "team", Job: "job", Task: "task"}
	return control.Hold{CheckedOrder: control.CheckedOrder{Order: control.Order{Kind: control.OrderQuarantine, Subject: subject, Hold: id}}, Disk: "disk"}
}

func want(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestAHoldLastsUntilItIsReleasedAndIsNeverMadeAgain(t *testing.T) {
	s, h := NewStore(t.TempDir()), quarantine(control.NewHoldID())
	want(t, "a path for an ID", s.Add(quarantine("../../etc/passwd")), wire.Invalid)
	want(t, "add", s.Add(h), nil)
	want(t, "its disk", s.CheckEvidence("disk"), wire.Denied)
	want(t, "another disk", s.CheckEvidence("other"), nil)
	for subject, covered := range map[control.Subject]bool{
		{Sandbox: "b", Namespace: "team", Job: "job"}:                true,
		{Sandbox: "b", Namespace: "team", Task: "task"}:              true,
		{Sandbox: "b", Namespace: "team", Job: "other"}:              false,
		{Sandbox: "b", Namespace: "other", Job: "job", Task: "task"}: false,
	} {
		if holds, err := s.Covering(subject); err != nil || (len(holds) == 1) != covered {
			t.Errorf("%v is under %v: %v", subject, holds, err)
		}
	}

	release := h.CheckedOrder
	release.Kind = control.OrderRelease
	want(t, "release", s.Release(release), nil)
	want(t, "its disk afterwards", s.CheckEvidence("disk"), nil)
	want(t, "add it again", s.Add(h), wire.Denied)
}

func TestAHoldThatCannotBeReadKeepsAllEvidence(t *testing.T) {
	s := NewStore(t.TempDir())
	want(t, "write", os.WriteFile(s.path("later"), []byte(`{"version": 2}`), 0o600), nil)
	if err := s.CheckEvidence("disk"); err == nil {
		t.Error("the disk may be removed")
	}
}
