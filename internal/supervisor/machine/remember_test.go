package machine

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestAFactIsFoundOnceForEachFile(t *testing.T) {
	cache, program := t.TempDir(), filepath.Join(t.TempDir(), "vmm")
	for _, step := range []struct {
		install, found, want string // an empty answer is a failure
	}{
		{"one", "", ""},
		{"", "1.0", "1.0"},
		{"", "not asked", "1.0"},
		{"two", "2.0", "2.0"},
		{"", "", "2.0"},
	} {
		if step.install != "" {
			if err := errors.Join(os.WriteFile(program+".new", []byte(step.install), 0o600), os.Rename(program+".new", program)); err != nil {
				t.Fatal(err)
			}
		}
		got, err := remember(cache, "version", program, func() (string, error) {
			if step.found == "" {
				return "", os.ErrInvalid
			}
			return step.found, nil
		})
		if got != step.want || (err != nil) != (step.want == "") {
			t.Errorf("%+v: got %q, %v", step, got, err)
		}
	}
}
