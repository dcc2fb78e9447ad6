package nodeinit

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/hcl/v2/hclwrite"

	"github.com/paddock-sandbox/paddock/vault"
)

// settings are the strings in the plugin's config block, by their names in the manual.
type settings map[string]string

const (
	keyPolicy       = "policy"
	keyStateDir     = "state_dir"
	keyKernel       = "kernel"
	keyVMM          = "cloud_hypervisor"
	keyVaultAddress = "vault.address"
	keyVaultCACert  = "vault.ca_cert"
)

func (s settings) vault() vault.Config {
	return vault.Config{
		Address: s[keyVaultAddress], CACert: s[keyVaultCACert],
		ClientCert: s["vault.client_cert"], ClientKey: s["vault.client_key"], TLSServerName: s["vault.tls_server_name"],
	}
}

// render returns a file for Nomad's configuration. It sets plugin_dir unless that is empty.
func (s settings) render(pluginDir string) ([]byte, error) {
	var config, vaultBlock string
	for _, key := range slices.Sorted(maps.Keys(s)) {
		name, inVault := strings.CutPrefix(key, "vault.")
		line, err := attribute(name, s[key])
		switch {
		case err != nil:
			return nil, err
		case inVault:
			vaultBlock += line
		default:
			config += line
		}
	}
	if vaultBlock != "" {
		config += "\nvault {\n" + vaultBlock + "}\n"
	}
	top, err := attribute("plugin_dir", pluginDir)
	if err != nil {
		return nil, err
	}
	const header = "# Paddock's task driver. nomad.md, in Paddock's manual, has every setting.\n# Restart Nomad after an edit.\n"
	return hclwrite.Format([]byte(header + top + "\nplugin \"paddock\" {\nconfig {\n" + config + "}\n}\n")), nil
}

// attribute returns one line of HCL, or nothing for an empty value.
func attribute(name, value string) (string, error) {
	switch {
	case value == "":
		return "", nil
	case strings.Contains(value, "${") || strings.Contains(value, "%{"):
		return "", fmt.Errorf("%s: Nomad would take %q for a template; choose a name without ${ or %%{", name, value)
	}
	return name + " = " + strconv.Quote(value) + "\n", nil
}
