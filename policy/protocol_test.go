package policy_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func planWithCredential(settings string) (plan.Plan, error) {
	rules, err := policy.Parse("policy.hcl", []byte("credential \"c\" {\n"+settings+"\n}"))
	if err != nil {
		return plan.Plan{}, err
	}
	return rules.Decide(policy.Request{Operator: true, Spec: policy.Spec{Image: "alpine", Command: "true", Credentials: []string{"c"}}})
}

func TestACredentialThatCouldNeverWorkIsRefused(t *testing.T) {
	const postgres = "protocol = \"postgres\"\nhosts = [\"db.test\"]\n"
	for settings, want := range map[string]string{
		`hosts = ["db.test:5432"]`:                        `add protocol = "postgres"`,
		`hosts = ["postgresql://db.test"]`:                `add protocol = "postgres"`,
		`hosts = ["git.test:22"]`:                         `add protocol = "ssh"`,
		`hosts = ["db.test:3306"]`:                        "MySQL's",
		"protocol = \"mysql\"\nhosts = [\"db.test\"]":     "choose from",
		"hosts = [\"a.test\"]\ndatabase = \"orders\"":     `database: it does not apply to protocol "http"`,
		postgres + `basic = "{secret}"`:                   `basic: it does not apply to protocol "postgres"`,
		postgres + `paths = ["/a"]`:                       `paths: it does not apply`,
		postgres + `max_tokens = 1`:                       `max_tokens: it does not apply`,
		postgres + `ca_cert = "ca.pem"`:                   "is relative",
		postgres + `database = "a\nb"`:                    "no control character",
		`protocol = "postgres"`:                           "name at least one host",
		"protocol = \"http\"\nhosts = [\"db.test:5432\"]": "",
		postgres: "",
	} {
		_, err := planWithCredential("from_env = \"A\"\n" + settings)
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngives %v, want %q", settings, err, want)
		}
	}
}

func TestACredentialOnAnotherProtocolsPortStopsOnlyItsOwnJobs(t *testing.T) {
	rules, err := policy.Parse("policy.hcl", []byte("credential \"c\" {\nfrom_env = \"A\"\nhosts = [\"db.test:5432\"]\n}"))
	if err == nil {
		_, err = rules.Decide(policy.Request{Operator: true, Spec: policy.Spec{Image: "alpine", Command: "true"}})
	}
	if err != nil {
		t.Error(err)
	}
}

func TestOnlyALeasedUserMayAlterItsRole(t *testing.T) {
	for source, guarded := range map[string]bool{
		`from_env = "A"`: true,
		`vault { path = "database/static-creds/app" }`:                  true,
		"vault {\npath = \"database/creds/app\"\ndynamic = \"read\"\n}": false,
		"from_env = \"A\"\nmay_alter_role = true":                       false,
	} {
		p, err := planWithCredential("protocol = \"postgres\"\nhosts = [\"db.test\"]\n" + source)
		if err != nil {
			t.Fatal(err)
		}
		if c, bound := p.CredentialFor("db.test", 5432); !bound || c.GuardsRole() != guarded || p.Env["PGSSLROOTCERT"] != plan.TrustBundle {
			t.Errorf("%s gives %+v and %v", source, c, p.Env)
		}
	}
}

func TestVaultDataTakesListsAndMaps(t *testing.T) {
	block := func(data string) string {
		return "hosts = [\"a.test\"]\nvault {\npath = \"a/b\"\ndynamic = \"write\"\ndata = " + data + "\n}"
	}
	p, err := planWithCredential(block(`{ ttl = 60, scopes = ["a", 1], claims = { b = { c = true } } }`))
	if err != nil {
		t.Fatal(err)
	}
	if got, _ := json.Marshal(p.Credentials[0].Vault.Data); string(got) != `{"claims":{"b":{"c":true}},"scopes":["a",1],"ttl":"60"}` {
		t.Errorf("the data is %s", got)
	}
	for data, want := range map[string]string{`["a"]`: "write it as a map", `{ a = b }`: "Variables not allowed"} {
		if _, err := planWithCredential(block(data)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v", data, err)
		}
	}
}
