package machine

import (
	"strings"
	"testing"
)

func TestKernelFloor(t *testing.T) {
	for release, supported := range map[string]bool{
		"5.14.0-427.el9.x86_64": false, "5.19.17": false, "6.0.12": false, "": false,
		"6.1.0-37-cloud-amd64": true, "6.12.38+deb13-amd64": true, "7.0.0-rc1": true, "10.0": true,
	} {
		err := checkRelease("the host's kernel", release, "upgrade it")
		if (err == nil) != supported {
			t.Errorf("%q gives %v", release, err)
		} else if err != nil && !strings.Contains(err.Error(), release+", and Paddock needs 6.1 or later; upgrade it") {
			t.Errorf("%q is refused with: %v", release, err)
		}
	}
}
