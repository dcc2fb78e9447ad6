package policy

import (
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/pathrule"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Mount is a task's volume_mount.
type Mount struct {
	// HostPath is empty if it is not known yet. Only the node knows where a volume is.
	HostPath    string
	Destination string
	ReadOnly    bool
}

func parseHostPaths(at report, entries []string) (dirs []string) {
	for at, entry := range each(at, entries) {
		dir := path.Clean(strings.TrimSpace(entry))
		switch {
		case !path.IsAbs(dir) || message.Printable(dir) != dir:
			at.addf(`%s is not an absolute path: write one such as "/srv/datasets"`, message.Quote(entry))
		case strings.Contains(dir, "*"):
			at.addf("%s has a wildcard: name a directory, which covers all that is below it", message.Quote(entry))
		case dir == "/":
			at.addf("%s is the whole host: name the directories that hold the volumes", message.Quote(entry))
		}
		dirs = append(dirs, dir)
	}
	slices.Sort(dirs) // the outermost first, so that links may lead anywhere in it
	return dirs
}

func (d decision) volumes() (volumes []plan.Volume) {
	for at, m := range each(d.at.field("volume_mount"), d.req.Mounts) {
		at = at.about(m.Destination)
		v := plan.Volume{Destination: path.Clean(m.Destination), Writable: !m.ReadOnly}
		if pathrule.CheckDirectory(v.Destination) != nil {
			at.addf(`%s cannot hold a volume: write an absolute path outside %s, such as "/data"`, message.Quote(m.Destination), message.List(pathrule.KernelDirs))
		}

		asked := "the volume at " + message.Quote(m.Destination)
		if m.HostPath != "" {
			v.HostPath = path.Clean(m.HostPath)
			asked += ", from " + message.Quote(v.HostPath) + ","
		}
		listed, setting := slices.Concat(d.profile.HostPaths, d.profile.WritablePaths), "host_paths list"
		if v.Writable {
			listed, setting = d.profile.WritablePaths, "writable_host_paths list"
			asked = "the volume is writable (unless you set read_only = true), and writing to " + asked
		}
		if i := slices.IndexFunc(listed, func(dir string) bool { return pathrule.Contains(dir, v.HostPath) }); i >= 0 {
			v.Within = listed[i]
		} else if m.HostPath != "" || len(listed) == 0 {
			d.refuse(at, asked, setting, message.List(listed))
		}
		volumes = append(volumes, v)
	}
	return volumes
}
