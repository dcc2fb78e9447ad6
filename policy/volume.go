package policy

import (
	"path"
	"slices"
	"strings"
)

// A Mount is a task's volume_mount.
type Mount struct {
	// HostPath is empty if it is not known yet. Only the node knows where a volume is.
	HostPath    string
	Destination string
	ReadOnly    bool
}

// A Volume is a directory of the host that the sandbox starts with a copy of.
type Volume struct {
	HostPath string `json:"host_path"`
	// Within is the entry of the profile's host_paths that has HostPath. Whoever
	// opens HostPath must follow no link out of it.
	Within      string `json:"within"`
	Destination string `json:"destination"`
	// Writable has the copy's files written back when the task ends.
	Writable bool `json:"writable,omitempty"`
}

// kernelDirs are filled by the sandbox's kernel.
var kernelDirs = []string{"/dev", "/proc", "/sys"}

// contains reports whether a clean path is dir or lies below it.
func contains(dir, file string) bool { return file == dir || strings.HasPrefix(file, dir+"/") }

func parseHostPaths(at report, entries []string) (dirs []string) {
	for at, entry := range each(at, entries) {
		dir := path.Clean(strings.TrimSpace(entry))
		switch {
		case !path.IsAbs(dir) || printable(dir) != dir:
			at.addf(`%s is not an absolute path: write one such as "/srv/datasets"`, quote(entry))
		case strings.Contains(dir, "*"):
			at.addf("%s has a wildcard: name a directory, which covers all that is below it", quote(entry))
		case dir == "/":
			at.addf("%s is the whole host: name the directories that hold the volumes", quote(entry))
		}
		dirs = append(dirs, dir)
	}
	slices.Sort(dirs) // the outermost first, so that links may lead anywhere in it
	return dirs
}

func (d decision) volumes() (volumes []Volume) {
	for at, m := range each(d.at.field("volume_mount"), d.req.Mounts) {
		at = at.about(m.Destination)
		v := Volume{Destination: path.Clean(m.Destination), Writable: !m.ReadOnly}
		if !path.IsAbs(v.Destination) || v.Destination == "/" || printable(v.Destination) != v.Destination ||
			slices.ContainsFunc(kernelDirs, func(dir string) bool { return contains(dir, v.Destination) }) {
			at.addf(`%s cannot hold a volume: write an absolute path outside %s, such as "/data"`, quote(m.Destination), list(kernelDirs))
		}

		asked := "the volume at " + quote(m.Destination)
		if m.HostPath != "" {
			v.HostPath = path.Clean(m.HostPath)
			asked += ", from " + quote(v.HostPath) + ","
		}
		listed, setting := slices.Concat(d.profile.HostPaths, d.profile.WritablePaths), "host_paths list"
		if v.Writable {
			listed, setting = d.profile.WritablePaths, "writable_host_paths list"
			asked = "the volume is writable (unless you set read_only = true), and writing to " + asked
		}
		if i := slices.IndexFunc(listed, func(dir string) bool { return contains(dir, v.HostPath) }); i >= 0 {
			v.Within = listed[i]
		} else if m.HostPath != "" || len(listed) == 0 {
			d.refuse(at, asked, setting, list(listed))
		}
		volumes = append(volumes, v)
	}
	return volumes
}
