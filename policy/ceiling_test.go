package policy

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The model spells out what each entry covers in a small world.
var (
	modelJobs = map[string][]string{
		"a": {"a", "a/dispatch-1-ff", "a/periodic-1"}, "a*": {"a", "ab", "a/dispatch-1-ff", "a/periodic-1"}, "*b": {"ab", "b"},
	}
	modelDirs = map[string][]string{
		"/srv":   {"/srv", "/srv/a", "/srv/a/b", "/srv/ab", "/srv/a/../ab"},
		"/srv/a": {"/srv/a", "/srv/a/b"},
		"/opt/":  {"/opt/x", "/srv/../opt/x"},
	}
	everyModelJob = []string{"a", "ab", "b", "c", "a/dispatch-1-ff", "a/periodic-1", "c/dispatch-b"}
	everyModelDir = []string{"/", "/etc", "/srv", "/srv/a", "/srv/a/b", "/srv/ab", "/srv/a/../ab", "/opt/x", "/srv/../opt/x"}
)

type modelProfile struct {
	jobs, dirs, logins, images        []string
	digest, exec, control, privileged bool
	sandboxes, connections            int
	audit                             plan.AuditLevel
}

func drawProfile(t *rapid.T) modelProfile {
	some := func(least int, of ...string) []string {
		return rapid.SliceOfN(rapid.SampledFrom(of), least, 2).Draw(t, "entries")
	}
	flag := func() bool { return rapid.Bool().Draw(t, "flag") }
	return modelProfile{
		jobs: some(1, names(modelJobs)...), dirs: some(0, names(modelDirs)...),
		logins: some(0, "a.test", "b.test"), images: some(1, "a.test/**", "b.test/**"),
		digest: flag(), exec: flag(), control: flag(), privileged: flag(),
		sandboxes: rapid.IntRange(1, 9).Draw(t, "sandboxes"), connections: rapid.IntRange(1, 4).Draw(t, "connections"),
		audit: rapid.SampledFrom(plan.AuditLevels()).Draw(t, "audit"),
	}
}

func (m modelProfile) hcl(name string, withJobs bool) string {
	var text strings.Builder
	fmt.Fprintf(&text, "profile %q {\naudit { min_level = %q }\ndefaults { max_connections = 1 }\nmax { max_connections = %d }\n", name, m.audit, m.connections)
	for setting, value := range map[string]any{
		"namespaces": []string{"default"}, "jobs": m.jobs, "host_paths": m.dirs, "registry_logins": m.logins, "images": m.images,
		"require_digest": m.digest, "exec": m.exec, "control": m.control, "privileged": m.privileged, "max_sandboxes_per_node": m.sandboxes,
	} {
		if literal, _ := json.Marshal(value); withJobs || setting != "jobs" {
			fmt.Fprintf(&text, "%s = %s\n", setting, literal)
		}
	}
	return text.String() + "}\n"
}

func covered(model map[string][]string, entries []string, item string) bool {
	return slices.ContainsFunc(entries, func(entry string) bool { return slices.Contains(model[entry], item) })
}

// This takes up the settings that TestNoPlanExceedsItsProfile leaves, and checks the
// converse too: what stays within its profile is admitted.
func TestAJobIsAdmittedExactlyWithinItsOwnProfile(t *testing.T) {
	verdicts := map[bool]int{}
	rapid.Check(t, func(t *rapid.T) {
		general, special := drawProfile(t), drawProfile(t)
		p, err := Parse("policy.hcl", []byte(general.hcl("general", false)+special.hcl("special", true)))
		if err != nil {
			t.Fatal(err)
		}
		job, m := rapid.SampledFrom(everyModelJob).Draw(t, "job"), general
		if covered(modelJobs, special.jobs, job) {
			m = special
		}
		if (p.Permit(Exec, "default", job) == nil) != m.exec || (p.Permit(Control, "default", job) == nil) != m.control {
			t.Fatal("access differs from the profile's")
		}

		digest := fmt.Sprintf("@sha256:%064d", 1)
		check := func(permitted bool, req Request) {
			req.Namespace, req.Job = "default", job
			if req.Spec.Image == "" {
				req.Spec.Image = strings.TrimSuffix(m.images[0], "**") + "app" + digest
			}
			decided, err := p.Decide(req)
			if verdicts[permitted]++; (err == nil) != permitted {
				t.Fatalf("%+v gives %v", req, err)
			}
			registry, _, _ := strings.Cut(req.Spec.Image, "/")
			if permitted && (decided.AnonymousPull == slices.Contains(m.logins, registry) || decided.MaxSandboxes != m.sandboxes ||
				decided.Egress.Budget.Connections > m.connections || decided.Audit.Level.Below(m.audit) || decided.Privileged && !m.privileged) {
				t.Fatalf("%+v gives %+v", req, decided)
			}
		}
		for _, registry := range []string{"a.test", "b.test"} {
			listed := slices.Contains(m.images, registry+"/**")
			check(listed, Request{Spec: Spec{Image: registry + "/app" + digest}})
			check(listed && !m.digest, Request{Spec: Spec{Image: registry + "/app:v1"}})
		}
		for _, dir := range everyModelDir {
			check(covered(modelDirs, m.dirs, dir), Request{Mounts: []Mount{{dir, "/data", true}}})
			check(false, Request{Mounts: []Mount{{dir, "/data", false}}})
		}
		for n := range 6 {
			check(n <= m.connections, Request{Spec: Spec{Egress: &EgressSpec{MaxConnections: n}}})
		}
		for _, level := range plan.AuditLevels() {
			check(!level.Below(m.audit), Request{Spec: Spec{Audit: &AuditSpec{Level: string(level)}}})
		}
		check(m.privileged, Request{Spec: Spec{Privileged: true}})
	})
	if len(verdicts) != 2 {
		t.Errorf("the verdicts are %v, which proves nothing", verdicts)
	}
}
