package policy

import (
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func mustParse(t *testing.T, src string) *Policy {
	t.Helper()
	p, err := Parse("policy.hcl", []byte(src))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	utf16 := func(order unicode.Endianness) func(string) string {
		return func(s string) string {
			s, _ = unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(s)
			return s
		}
	}
	policy, job := testdata(t, "policy.hcl"), testdata(t, "job.hcl")
	wantSpec, _ := ParseSpec("job.hcl", []byte(job))
	for name, save := range map[string]func(string) string{
		"BOM":              func(s string) string { return "\uFEFF" + s },
		"CRLF":             strings.NewReplacer("\n", "\r\n").Replace,
		"CR":               strings.NewReplacer("\n", "\r").Replace,
		"no final newline": strings.TrimSpace,
		"comments":         strings.NewReplacer("{\n", "{ # für ${x} (a*b)\n").Replace,
		"UTF-16LE":         utf16(unicode.LittleEndian),
		"UTF-16BE":         utf16(unicode.BigEndian),
	} {
		t.Run(name, func(t *testing.T) {
			if mustParse(t, save(policy)).Hash() != mustParse(t, policy).Hash() {
				t.Error("the policy changed")
			}
			if spec, err := ParseSpec("job.hcl", []byte(save(job))); err != nil || !reflect.DeepEqual(spec, wantSpec) {
				t.Errorf("got %+v, %v", spec, err)
			}
		})
	}
	if mustParse(t, strings.Replace(policy, "gist.", "api.", 1)).Hash() == mustParse(t, policy).Hash() {
		t.Error("a changed policy has the same hash")
	}
}

func TestLoadDirectory(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write("notes.txt", "not HCL")
	write(".#a.hcl", "not HCL")
	_, err := Load(dir)
	wantError(t, err, "no *.hcl file")

	whole := testdata(t, "policy.hcl")
	split := strings.Index(whole, "profile")
	write("a.hcl", whole[split:])
	write("b.hcl", whole[:split])
	if p, err := Load(dir); err != nil || p.Hash() != mustParse(t, whole).Hash() {
		t.Fatalf("a divided policy differs from the whole: %v", err)
	}

	write("c.hcl", whole[split:])
	_, err = Load(dir)
	wantError(t, err, "c.hcl:1:1", "already defined in "+filepath.Join(dir, "a.hcl"))
	_, err = Load(filepath.Join(dir, "absent.hcl"))
	wantError(t, err, "absent.hcl", "no such file")
	_, err = Load("/dev/zero")
	wantError(t, err, "limit of 1MiB")
}

func TestProblemsPointIntoTheFile(t *testing.T) {
	_, err := ParseSpec("job.hcl", []byte("egress {\n  allow = [\n    \"a.test\",\n    \"@pipy\", # \x1b[2J\n  ]\n}\nlimits { disk = 512 }"))
	const want = `job.hcl:4:5: egress.allow: "@pipy" is not a preset: choose from @crates, @debian, @github, @go, @npm, @pypi, @ubuntu
    4 |     "@pipy", # �[2J
job.hcl:7:17: limits.disk: "512" has no unit: write 512MiB, 512GiB or 512B
    7 | limits { disk = 512 }`
	if err == nil || err.Error() != want {
		t.Errorf("got\n%v\nwant\n%s", err, want)
	}
}

func TestBadPolicies(t *testing.T) {
	credential := func(body string) string {
		return "credential \"c\" {\nfrom_env = \"K\"\nhosts = [\"a.test\"]\n" + body + "\n}"
	}
	rule := func(body string) string {
		return profileWith("egress {\nrule {\nhost = \"a.test\"\n" + body + "\n}\n}")
	}
	for want, src := range map[string]string{
		`Did you mean "images"`:       profileWith(`image = ["x"]`),
		`"namespaces" is required`:    `profile "p" {}`,
		"is not a name":               `profile "a b" { namespaces = ["x"] }`,
		"is not a namespace":          `profile "p" { namespaces = ["a, b"] }`,
		"is not an isolation":         profileWith(`isolation = ["docker"]`),
		"isolation: the list is":      profileWith(`isolation = []`),
		"no credential block":         profileWith(`credentials = ["x"]`),
		"must be absolute":            profileWith(`images = ["oci:images/*"]`),
		"max.pids: 0 is below":        profileWith(`max { pids = 0 }`),
		"defaults.disk: 2GiB is abo":  profileWith("defaults { disk = \"2G\" }\nmax { disk = \"1G\" }"),
		"denied on every port":        profileWith(`egress { deny = ["10.0.0.0/8:22"] }`),
		"address or a CIDR":           profileWith(`egress { private = ["db.test"] }`),
		"not an HTTP method":          rule(`methods = ["GET, POST"]`),
		"paths: the list is empty":    rule(`paths = []`),
		"does not start with /":       rule(`paths = ["repos/**"]`),
		"** must stand alone":         rule(`paths = ["/repos/acme**"]`),
		"exactly one of":              credential(`from_file = "/k"`),
		"is relative":                 credential(`from_file = "k"`),
		"not a secret's path":         credential("vault {\npath = \"secret/../sys/x\"\nfield = \"k\"\n}"),
		"name alone":                  credential(`header = "X-Key: a"`),
		"belongs to HTTP":             credential(`header = "host"`),
		"line break":                  credential(`format = "{secret}\r\nHost: evil.test"`),
		"must contain {secret}":       credential(`format = "Bearer {token}"`),
		"at least 1":                  credential(`max_requests = 0`),
		"too wide for a secret":       credentialFor("c", "*.com", ""),
		"write $${ for a literal ${":  credential(`format = "${secret}"`),
		"no expressions":              profileWith(`images = [for a in [1] : a]`),
		"policy.hcl:1:5: a value is":  "a = 1e999999999",
		"policy.hcl:1:6: a value is":  "a = " + strings.Repeat("-", 10_000),
		"deeper than the limit of 16": "a = " + strings.Repeat("[", 10_000),
		"save the file as UTF-8":      profileWith("vault_role = \"caf\xe9\""),
		"and 10 more problems":        profileWith("egress { allow = [" + strings.Repeat(`"",`, 60) + "] }"),
	} {
		t.Run(want, func(t *testing.T) {
			_, err := Parse("policy.hcl", []byte(src))
			wantError(t, err, want, "policy.hcl:")
		})
	}
}

// The manual's first policy admits its first job.
func TestManual(t *testing.T) {
	example := func(page, pattern string) string {
		text, err := os.ReadFile("../docs/" + page)
		m := regexp.MustCompile(pattern).FindSubmatch(text)
		if m == nil {
			t.Fatalf("no example in %s: %v", page, err)
		}
		return string(m[1])
	}
	policy, job := example("policy.md", "(?s)```hcl\n(.*?)```"), example("jobs.md", "(?s)\n  config {\n(.*?)\n  }\n")
	if plan := mustDecide(t, policy, job, Request{Namespace: "agents"}); len(plan.Credentials) != 1 {
		t.Errorf("got %+v", plan)
	}
	cases, err := ParseCases("cases.hcl", []byte(example("policy.md", "(?s)```hcl\n(case .*?)```")))
	if err != nil {
		t.Fatal(err)
	}
	mustDecide(t, policy, "", Request{Namespace: cases[0].Namespace, Spec: *cases[0].Config})
}

// wantError fails unless err mentions every phrase.
func wantError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", phrases)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("error lacks %q:\n%v", phrase, err)
		}
	}
}
