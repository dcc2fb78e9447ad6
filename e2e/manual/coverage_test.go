//go:build e2e

package manual_test

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// elsewhere are the examples that other packages' tests hold. Each test's file must have the phrase.
var elsewhere = []struct{ page, phrase, file string }{
	{"git", `credential "github" may not push to "refs/heads/main": its push_branches are agent/**`, "e2e/broker/git_test.go"},
	{"records", "exec        cc a.c  (2 times, against 1)", "internal/app/report/compare/compare_test.go"},
	{"oncall", "nomad namespace apply paddock-ops", "e2e/oncall/cluster_test.go"},
	{"oncall", "paddock ls --nomad", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock revoke --nomad agent", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock quarantine --nomad --credential", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock diff --nomad agent", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock release --nomad helper", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock release --nomad agent --reason", "e2e/oncall/runbook_test.go"},
	{"oncall", "paddock requests --nomad", "e2e/oncall/runbook_test.go"},
	{"drain", "sharing {", "e2e/drain/main_test.go"},
	{"serve", `volume_mounts={"/data": volume}`, "e2e/serve/testdata/volumes.py"},
	{"serve", `"Bearer " + Secret.fill("api")`, "e2e/serve/testdata/calls.py"},
	{"templates", "templates/code-interpreter", "e2e/serve/interpreter_slow_test.go"},
	{"templates", `template "code-interpreter-v1"`, "e2e/serve/interpreter_slow_test.go"},
	{"templates", "from e2b_code_interpreter import Sandbox", "e2e/serve/testdata/interpreter.py"},
	{"templates", "Template.build(", "e2e/serve/testdata/build.py"},
	{"templates", "--path", "e2e/serve/harness_test.go"},
	{"first-day-ops", "sha256sum --check", "e2e/release/release_test.go"},
	{"production", "tar -xzf", "e2e/release/release_test.go"},
	{"first-day-ops", "paddock node init", "e2e/release/debian_test.go"},
	{"production", "systemctl daemon-reload", "e2e/release/debian_test.go"},
	{"production", "--allow-downgrades", "e2e/release/release_test.go"},
}

// illustrated are the pages whose plain text blocks are drawings and measurements, not examples.
var illustrated = []string{"architecture", "development", "formats", "performance"}

// scripted matches a script's use of a block, and captures the page and the phrase.
var scripted = regexp.MustCompile(`(?m)^(?:! )?(?:run|start|save|shows) (\S+) '([^']+)'`)

func TestEveryBlockIsCovered(t *testing.T) {
	m, covered := pages(t), map[manual.Block]string{}
	cover := func(how, page, phrase string) {
		block, err := m.Find(page, phrase)
		must(t, err)
		covered[block] = how
	}
	scripts, err := filepath.Glob("testdata/*.txtar")
	must(t, err)
	for _, script := range scripts {
		for _, use := range scripted.FindAllStringSubmatch(read(t, script), -1) {
			cover("in a script", use[1], use[2])
		}
	}
	for _, e := range elsewhere {
		cover("in another package", e.page, e.phrase)
		if !strings.Contains(read(t, inCheckout(t, e.file)), e.phrase) {
			t.Errorf("%s no longer has %q", e.file, e.phrase)
		}
	}

	tally := map[string]int{}
	for _, page := range m {
		for _, b := range page.Blocks {
			switch {
			case covered[b] != "":
				tally[covered[b]]++
			case isPolicy(b) || asJob(b) != "":
				tally["parsed and judged"]++
			case b.Language == "sh" && strings.TrimSpace(makeLine.ReplaceAllString(b.Text, "")) == "":
				tally["planned by make"]++
			case (b.Language == "" || b.Language == "text") && slices.Contains(illustrated, page.Name):
				tally["illustrations"]++
			default:
				t.Errorf("no test covers %s: use it in a script in e2e/manual/testdata", b)
			}
		}
	}
	t.Log(tally)
}

var makeLine = regexp.MustCompile(`(?m)^(?:\w+=\S+ )*make .*$`)

// These would run the tests within the tests, so make only plans them.
func TestMakeKnowsItsTargets(t *testing.T) {
	testenv.NeedProgram(t, "make")
	for _, page := range pages(t) {
		for _, b := range page.Blocks {
			if b.Language != "sh" {
				continue
			}
			for _, line := range makeLine.FindAllString(b.Text, -1) {
				cmd := exec.CommandContext(t.Context(), "bash", "-c", strings.Replace(line, "make ", "make --dry-run ", 1))
				cmd.Dir = inCheckout(t, ".")
				if output, err := cmd.CombinedOutput(); err != nil {
					t.Errorf("%s: %s: %v\n%s", b, line, err, output)
				}
			}
		}
	}
}
