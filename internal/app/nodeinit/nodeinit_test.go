package nodeinit

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// readFrom reads the settings of a node whose Nomad has one file of configuration.
func readFrom(t *testing.T, text string, o Options) (*setup, error) {
	t.Helper()
	o.NomadConfig = t.TempDir()
	// HCL tells JSON by its content.
	if err := os.WriteFile(filepath.Join(o.NomadConfig, "client.hcl"), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	s := &setup{Options: o}
	return s, s.readSettings()
}

func TestABlockThatWouldStopNomadIsRefused(t *testing.T) {
	for config, want := range map[string]string{
		`valut { address = "https://vault.test" }`: `no setting "valut"`,
		`vault { url = "https://vault.test" }`:     `no setting "vault.url"`,
		`Policy = "/policy.d"`:                     `no setting "Policy"`,
		`policy = "policy.d"`:                      "policy must be an absolute path",
		`registry_mirrors = ["mirror.test"]`:       "is not a registry mirror",
		`records { keep_for = "soon" }`:            "records.keep_for",
		`always_boot = "often"`:                    "always_boot",
	} {
		_, err := readFrom(t, `plugin "paddock" { config { `+config+` } }`, Options{})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "client.hcl") {
			t.Errorf("%s: got %v, want an error with the file and %q", config, err, want)
		}
	}
}

func TestABlockIsReadHoweverItIsWritten(t *testing.T) {
	for _, text := range []string{
		"# ours\r\nplugin \"paddock\" {\r\n config {\r\n state_dir = \"/state/\"\r\n always_boot = true\r\n no_proxy = []\r\n vault { address = \"https://vault.test\" }\r\n" +
			"records { s3 { url = \"https://s3.test/bucket\" } }\r\n cache {}\r\n }\r\n}\r\n",
		`plugin "paddock" { config = { state_dir = "/state", always_boot = "true", no_proxy = ["a.test"], vault = { address = "https://vault.test/" } } }`,
		`{"plugin": {"paddock": {"config": {"//": "ours", "state_dir": "/state", "kernel": null, "always_boot": true, "no_proxy": [], "vault": {"address": "https://vault.test"},
			"records": {"s3": {"url": "https://s3.test/bucket"}, "otlp": {"url": "https://otlp.test"}}}}}}`,
		`{"plugin": [{"paddock": [{"config": [{"state_dir": "/state", "always_boot": true, "vault": [{"address": "https://vault.test"}]}]}]}]}`,
	} {
		s, err := readFrom(t, text, Options{StateDir: "/state", VaultAddress: "https://vault.test"})
		if err != nil || filepath.Clean(s.host.StateDir) != "/state" || !s.host.AlwaysBoot {
			t.Errorf("%s: got %+v, %v", text, s.host, err)
		}
	}
}

func TestAnAgentThatIsNoClientIsPointedOut(t *testing.T) {
	for text, warned := range map[string]bool{
		`server { enabled = true }`:       true,
		`client { enabled = false }`:      true,
		`Client { enabled = true }`:       false,
		`{"client": {"enabled": "true"}}`: false,
	} {
		s, err := readFrom(t, text, Options{})
		if err != nil || (len(s.findings) > 0) != warned {
			t.Errorf("%s: got %v, %v", text, s.findings, err)
		}
	}
}

func TestANewBlockHasVaultsNamespace(t *testing.T) {
	t.Setenv("VAULT_ADDR", "https://vault.test")
	t.Setenv("VAULT_NAMESPACE", "admin")
	s, err := readFrom(t, "", Options{})
	if err != nil {
		t.Fatal(err)
	}
	text, err := s.plugin.render("")
	if err != nil || !strings.Contains(string(text), `namespace = "admin"`) {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestTheVMMIsTheOneThatAnExistingBlockWillRun(t *testing.T) {
	searched := []string{t.TempDir(), t.TempDir()}
	s, err := readFrom(t, `plugin "paddock" {}`, Options{BinDir: searched[0]})
	if err != nil {
		t.Fatal(err)
	}
	if path, err := s.vmmPath(searched); err != nil || filepath.Dir(path) != searched[0] {
		t.Errorf("with none installed, got %s, %v", path, err)
	}
	installed := filepath.Join(searched[1], "cloud-hypervisor")
	if err := os.WriteFile(installed, nil, 0o700); err != nil {
		t.Fatal(err)
	}
	if path, err := s.vmmPath(searched); err != nil || path != installed {
		t.Errorf("got %s, %v, which would hide %s", path, err, installed)
	}
	if _, err := s.vmmPath(searched[1:]); err == nil || !strings.Contains(err.Error(), "add cloud_hypervisor =") {
		t.Errorf("with a directory that is not searched, got %v", err)
	}
}
