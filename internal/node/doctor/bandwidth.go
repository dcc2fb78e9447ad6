package doctor

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// examineBandwidth says how sandboxes share the disk of the state directory.
func examineBandwidth(host sandbox.Host) Finding {
	const subject = "disk bandwidth"
	if unix.Access("/sys/block", unix.W_OK) != nil {
		return Finding{Warn, subject, "/sys is read-only, so one namespace sandbox can take the whole disk; mount it writable"}
	}
	bound := fmt.Sprintf("each sandbox may have %s in flight", blockqueue.Requests*blockqueue.RequestKiB*plan.KiB)
	if by := weigher(cmp.Or(host.StateDir, sandbox.DefaultStateDir)); by != "" && cgroup.CanWeighIO() {
		return Finding{OK, subject, fmt.Sprintf("%s, and %s weighs them equally", bound, by)}
	}
	return Finding{OK, subject, bound + "; a privileged VM can lift that, since neither iocost nor BFQ is known to weigh cgroups on this disk"}
}

// weigher names what shares the disk that holds dir among cgroups, if anything is found to.
func weigher(dir string) string {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) != nil {
		return ""
	}
	disk, err := filepath.EvalSymlinks(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
	if err != nil {
		return "" // btrfs and network filesystems have no one device
	}
	attribute := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(disk, name)) // not every device has it
		return strings.TrimSpace(string(text))
	}
	if attribute("partition") != "" {
		disk = filepath.Dir(disk)
	}
	switch {
	case cgroup.HasIOCost(attribute("dev")):
		return "iocost"
	case strings.Contains(attribute("queue/scheduler"), "[bfq]"):
		return "BFQ"
	}
	return ""
}
