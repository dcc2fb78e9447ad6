package cli

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// runCheck runs `paddock policy check` with the example policy.
func runCheck(args ...string) (output string, status exitStatus) {
	var out strings.Builder
	cmd := checkCommand()
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetOut(&out)
	cmd.SetArgs(withNomadSpelling(append([]string{"policy", "--policy", "../../../jobs/policy.hcl"}, args...))[1:])
	status, _ = errors.AsType[exitStatus](cmd.Execute())
	return out.String(), status
}

func TestCheckGivesAVerdictAndAStatus(t *testing.T) {
	const example = "../../../jobs/agent.nomad.hcl"
	t.Setenv("NOMAD_NAMESPACE", "")
	dir := t.TempDir()
	vars, bare := filepath.Join(dir, "vars"), filepath.Join(dir, "bare.json")
	if err := errors.Join(
		os.WriteFile(vars, []byte(`image = "ruby"`), 0o600),
		os.WriteFile(bare, []byte(`{"ID": "j", "Type": "batch", "TaskGroups": [{"Tasks": [{"Driver": "paddock", "Config": {"image": "python"}}]}]}`), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args   []string
		status exitStatus
		want   string
	}{
		{[]string{example}, 0, "agent.nomad.hcl: admitted"},
		{[]string{"-var", "isolation=namespace", example}, 1, "|         isolation   = var.isolation"},
		{[]string{"-var-file=" + vars, example}, 1, "library/ruby"},
		{[]string{"--var-file", vars, "--var", "image=python", example}, 0, "admitted"},
		{[]string{bare, example}, 1, `namespace "default"`},
		{[]string{"-namespace", "agents", bare}, 0, "warning: "},
		{[]string{"absent", bare}, 2, "absent: unreadable"},
		{[]string{"--json", "--policy", vars, example}, 2, `{"error":"`},
	} {
		if output, status := runCheck(c.args...); status != c.status || !strings.Contains(output, c.want) {
			t.Errorf("%q: got status %d, want %d and %q:\n%s", c.args, status, c.status, c.want, output)
		}
	}
}

func TestCheckPrintsJSON(t *testing.T) {
	output, status := runCheck("--json", "-var", "image=ruby", "../../../jobs/agent.nomad.hcl")
	var report checkReport
	if err := json.Unmarshal([]byte(output), &report); err != nil || status != exitNo {
		t.Fatalf("status %d, %v: %s", status, err, output)
	}
	job := report.Jobs[0]
	if p := job.Problems[0]; job.Verdict != "refused" || report.PolicyHash == "" || p.Field != "config.image" || p.Line == 0 || !strings.Contains(p.Excerpt, "var.image") {
		t.Errorf("got %s", output)
	}
}
