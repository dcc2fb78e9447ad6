package policy_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy"
)

func TestAuditAndPrivilege(t *testing.T) {
	const noPolicy = "-"
	level := func(l string) string { return fmt.Sprintf("audit {\n level = %q\n}", l) }
	least := func(l string) string { return fmt.Sprintf("audit {\n min_level = %q\n}", l) }
	deny := func(names string) string { return "syscalls {\n deny = [" + names + "]\n}" }
	for _, c := range []struct{ profile, job, want string }{
		{"", "", "{standard false} [] false"},
		{"", level(" Full"), "{full false} [] false"},
		{"", level("off"), `"off" is not permitted by profile "p", whose audit.min_level is: standard`},
		{noPolicy, level("off"), "not permitted without a policy"},
		{"", level("loud"), `"loud" is not an audit level: choose from off, standard, full`},
		{least("off"), "", "{standard false}"},
		{least("off"), level("off"), "{off false}"},
		{least("full"), "", "{full false}"},
		{least("full"), level("standard"), "whose audit.min_level is: full"},
		{least("most"), "", `"most" is not an audit level`},
		{"audit {\n overflow = \"stop\"\n}", "", "{standard true}"},
		{"audit {\n overflow = \"wait\"\n}", "", `write "drop" or "stop"`},

		{"", deny(`"ptrace", "Open", "ptrace"`), "[open ptrace]"},
		{"", deny(`"ptarce"`), `"ptarce" is not a system call`},
		{"", deny(`"execve"`), "execve cannot be denied"},

		{"privileged = true", "", "[] false"},
		{"privileged = true", "privileged = true", "[] true"},
		{"", "privileged = true", `not permitted by profile "p"`},
		{noPolicy, "privileged = true", "not permitted without a policy"},
		{"privileged = true\nisolation = [\"namespace\"]", "privileged = true", "shares the host's kernel"},
	} {
		path := ""
		if c.profile != noPolicy {
			path = filepath.Join(t.TempDir(), "policy.hcl")
			if err := os.WriteFile(path, []byte("profile \"p\" {\nnamespaces = [\"*\"]\n"+c.profile+"\n}"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if got := auditOutcome(path, "image = \"busybox\"\n"+c.job); !strings.Contains(got, c.want) {
			t.Errorf("profile %q, job %q: got %s, want %s", c.profile, c.job, got, c.want)
		}
	}
}

// auditOutcome returns part of a job's plan, or else the first error.
func auditOutcome(policyPath, job string) string {
	rules, err := policy.Load(policyPath)
	if err != nil {
		return err.Error()
	}
	spec, err := policy.ParseSpec("job.hcl", []byte(job))
	if err != nil {
		return err.Error()
	}
	plan, err := rules.Decide(policy.Request{Spec: spec, Namespace: "default"})
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(plan.Audit, plan.DenySyscalls, plan.Privileged)
}
