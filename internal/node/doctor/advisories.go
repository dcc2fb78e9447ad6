package doctor

import (
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A release is a version of Cloud Hypervisor: major, then minor.
type release [2]int

func (r release) String() string { return fmt.Sprintf("v%d.%d", r[0], r[1]) }

func (r release) before(other release) bool { return slices.Compare(r[:], other[:]) < 0 }

// tested is the release that the conformance suite has passed on.
var tested = release{53, 0}

// An advisory is a published flaw in Cloud Hypervisor.
type advisory struct {
	id, problem string
	// fixed lists the first good release of each line that got one, oldest first.
	fixed []release
}

var advisories = []advisory{
	{"GHSA-3r3x-6hgg-2m38", "a use-after-free in virtio-pmem, a device that Paddock does not attach", []release{{53, 1}, {54, 1}, {55, 0}}},
	{"CVE-2026-45782", "a guest may escape through block I/O", []release{{51, 2}, {52, 0}}},
	{"CVE-2026-27211", "a guest can read the VMM's files through its disk", []release{{50, 1}, {51, 0}}},
}

// fixFor returns the nearest release without the flaw, which is r if r is sound.
func (a advisory) fixFor(r release) release {
	for _, fixed := range a.fixed {
		if r.before(fixed) {
			return fixed
		} else if r[0] == fixed[0] {
			break
		}
	}
	return r
}

// warnings returns what an operator should know before relying on an isolation
// that is present in the given version.
func warnings(name plan.Isolation, version string) []string {
	switch {
	case version == "":
		return nil
	case name == plan.Namespace:
		return []string{"shares the host's kernel, so a kernel exploit escapes; prefer a VM for hostile code"}
	case name == plan.QEMU && machine.KVM() != nil:
		return []string{"emulation is slow, and QEMU does not promise that it contains a hostile guest; Paddock's jail is then the boundary"}
	case name == plan.CloudHypervisor:
		return releaseWarnings(version)
	}
	return nil
}

func releaseWarnings(version string) (warnings []string) {
	var r release
	_, _ = fmt.Sscanf(version, "%d.%d", &r[0], &r[1]) // what cannot be read is taken for very old
	if r != tested {
		warnings = append(warnings, fmt.Sprintf("%s is untested; Paddock is tested on %s", r, tested))
	}
	for _, a := range advisories {
		if fix := a.fixFor(r); fix != r {
			warnings = append(warnings, fmt.Sprintf("%s has advisory %s (%s); %s fixes it", r, a.id, a.problem, fix))
		}
	}
	return warnings
}
