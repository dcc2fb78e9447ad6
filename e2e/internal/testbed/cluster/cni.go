package cluster

import (
	"errors"
	"os"
	"path/filepath"
)

// NoNetworkMode is a group's network mode that gives it a namespace connected to
// nothing. Nomad's own mode for that, "none", fails to start in version 1.11.3.
const NoNetworkMode = "cni/no-network"

// The CNI plugin behind it does nothing, and reports the address that Nomad insists on.
const (
	noNetworkConfig = `{"cniVersion": "1.0.0", "name": "no-network", "plugins": [{"type": "loopback"}]}`
	noNetworkPlugin = `#!/bin/sh
cat >/dev/null
echo '{"cniVersion": "1.0.0", "interfaces": [{"name": "'$CNI_IFNAME'", "sandbox": "'$CNI_NETNS'"}],
  "ips": [{"interface": 0, "address": "192.0.2.2/32"}]}'
`
)

func (n *Nomad) installNoNetwork() error {
	dir := filepath.Join(n.Dir, "cni")
	return errors.Join(
		os.Mkdir(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "no-network.conflist"), []byte(noNetworkConfig), 0o644),
		os.WriteFile(filepath.Join(dir, "loopback"), []byte(noNetworkPlugin), 0o755),
	)
}
