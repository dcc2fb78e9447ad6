package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func nodeWithPolicy(t *testing.T, text string) *configuredNode {
	file := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	d, err := configured(t, object{"policy": file, "state_dir": t.TempDir()})
	must(t, err)
	n := d.node.Load()
	n.coreMHz = 2000
	return n
}

func TestPolicyThatWasNeverGoodIsReportedAndNotQuoted(t *testing.T) {
	n := nodeWithPolicy(t, "\nprofile \"p\" { namespaces = [\"classified name\"] }")
	status := n.PolicyStatus()
	health := n.fingerprint(status, nil)
	if health.GetHealth() != pb.FingerprintResponse_UNHEALTHY || !strings.Contains(health.GetHealthDescription(), "line 2 of /") {
		t.Errorf("the fingerprint is %v", health)
	}
	_, err := n.configForTask(t.Context(), testTask(t))
	if !isRecoverable(err) {
		t.Fatalf("a task gets %v", err)
	}
	if shown := health.String() + err.Error(); strings.Contains(shown, "classified") || !strings.Contains(status.Detail, "classified") {
		t.Errorf("authors see %q, and the log has %q", shown, status.Detail)
	}
}

func TestVolumesStayWithinTheListedPath(t *testing.T) {
	listed, outside := t.TempDir(), t.TempDir()
	must(t, os.MkdirAll(listed+"/v2/sub", 0o700))
	must(t, os.WriteFile(listed+"/file", nil, 0o600))
	for link, target := range map[string]string{"latest": "v2", "absolute": outside, "relative": "../" + filepath.Base(outside), "parent": ".."} {
		must(t, os.Symlink(target, filepath.Join(listed, link)))
	}
	n := nodeWithPolicy(t, fmt.Sprintf("profile \"p\" {\nnamespaces = [\"default\"]\nhost_paths = [%q]\n}", listed))
	for below, refusal := range map[string]string{
		"": "", "/v2": "", "/latest": "", "/latest/sub": "",
		"/absolute": "must stay within", "/relative": "must stay within", "/parent/" + filepath.Base(outside): "must stay within",
		"/..": "not permitted", "-sibling": "not permitted", "/file": "not a directory", "/absent": "not a directory",
	} {
		task := testTask(t)
		task.Mounts = []*pb.Mount{{HostPath: listed + below, TaskPath: "/data", Readonly: true}}
		config, err := n.configForTask(t.Context(), task)
		if refusal != "" {
			wantError(t, err, refusal)
		} else if want := []plan.Volume{{HostPath: listed + below, Within: listed, Destination: "/data"}}; err != nil || !slices.Equal(config.Plan.HostVolumes, want) {
			t.Errorf("%s gives %v, %v", below, config.Plan.HostVolumes, err)
		}
	}
}
