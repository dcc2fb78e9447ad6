package cgroup

import (
	"os"
	"slices"
	"strings"
)

// WeighIO gives the group the same weight as its siblings on each disk that weighs cgroups,
// which takes BFQ or iocost. It does nothing unless [CanWeighIO], because to pass the controller
// down from the root would change how the host's own services share its disks.
func (g Group) WeighIO() {
	if g.isV2() {
		_ = write(g.parent().in(g.unified), "cgroup.subtree_control", "+io")
	}
}

// CanWeighIO reports whether the host gives the io controller of version 2 to its cgroups.
func CanWeighIO() bool {
	controllers, _ := readString(mountPoint, "cgroup.subtree_control") // version 1 has no such file
	return slices.Contains(strings.Fields(controllers), "io")
}

// HasIOCost reports whether iocost is on for the disk with a number such as "8:0".
func HasIOCost(disk string) bool {
	settings, _ := os.ReadFile(mountPoint + "/io.cost.qos") // the kernel may lack it
	return strings.Contains("\n"+string(settings), "\n"+disk+" enable=1 ")
}
