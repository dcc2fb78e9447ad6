package policy

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Storage is what a sandbox takes from its node's stores, and may leave in them.
type Storage struct {
	// Namespace owns the snapshots and volumes. No other can name them.
	Namespace string `json:"namespace"`
	// Snapshot is the one to start from. With DiskOnly its processes are left out.
	Snapshot string `json:"snapshot,omitempty"`
	DiskOnly bool   `json:"disk_only,omitempty"`
	// Setup is a command whose result the node keeps, and starts the sandbox from.
	Setup   []string      `json:"setup,omitempty"`
	Volumes []NamedVolume `json:"volumes,omitempty"`
	Quota   Quota         `json:"quota"`
}

// A Quota bounds what one namespace keeps on one node.
type Quota struct {
	Snapshots     int  `json:"snapshots"`
	SnapshotSpace Size `json:"snapshot_space"`
	VolumeSpace   Size `json:"volume_space"`
}

// A NamedVolume is a disk that outlives its sandbox.
type NamedVolume struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Size is zero for that of the volume as it is, or DefaultVolumeSize for a new one.
	Size Size `json:"size,omitempty"`
}

// VolumeSpec is a job's volume block.
type VolumeSpec struct {
	Name string `hcl:"name"`
	Path string `hcl:"path"`
	Size string `hcl:"size,optional"`
}

const (
	// DefaultVolumeSize is the size of a new volume for which none was given.
	DefaultVolumeSize = GiB
	// MaxVolumes is how many named volumes a sandbox can have. Each is a device of its VM.
	MaxVolumes = 3
	// ForkPrefix begins the name of a snapshot that was made only to fork a sandbox.
	ForkPrefix = "fork:"
)

var (
	snapshotsLimit     = limit[int]{"max_snapshots", 100, 0, 1e5}
	snapshotSpaceLimit = limit[Size]{"max_snapshot_space", 16 * GiB, MiB, 1024 * TiB}
	volumeSpaceLimit   = limit[Size]{"max_volume_space", 16 * GiB, diskLimit.least, 1024 * TiB}
	volumeSizeLimit    = limit[Size]{"size", 0, diskLimit.least, diskLimit.most}
)

// CheckName refuses what cannot name a namespace, a snapshot or a volume.
func CheckName(name string) error {
	if !nameSyntax.MatchString(name) {
		return fmt.Errorf("%s is not a name: use up to 128 letters, digits, -, _ and ., the first a letter or a digit", quote(name))
	}
	return nil
}

// CheckSnapshotName refuses a name by which a job may neither make nor use a snapshot.
func CheckSnapshotName(name string) error { return CheckName(strings.TrimPrefix(name, ForkPrefix)) }

type storageBlock struct {
	MaxSnapshots     *int     `hcl:"max_snapshots,optional"`
	MaxSnapshotSpace string   `hcl:"max_snapshot_space,optional"`
	Volumes          []string `hcl:"volumes,optional"`
	MaxVolumeSpace   string   `hcl:"max_volume_space,optional"`
}

// storageRules is a profile's storage block. What is zero in Max has its default.
type storageRules struct {
	NoSnapshots bool
	Volumes     []string // patterns of names
	Max         Quota
}

func (b storageBlock) parse(at report) storageRules {
	rules := storageRules{
		NoSnapshots: b.MaxSnapshots != nil && *b.MaxSnapshots == 0,
		Max: Quota{
			Snapshots:     snapshotsLimit.optional(at, b.MaxSnapshots),
			SnapshotSpace: snapshotSpaceLimit.parse(at, b.MaxSnapshotSpace, ParseSize),
			VolumeSpace:   volumeSpaceLimit.parse(at, b.MaxVolumeSpace, ParseSize),
		},
	}
	for at, pattern := range each(at.field("volumes"), b.Volumes) {
		pattern = strings.TrimSpace(pattern)
		if !nameSyntax.MatchString(strings.ReplaceAll(pattern, "*", "x")) {
			at.addf("%s is not a volume's name: use letters, digits, -, _, . and the wildcard *", quote(pattern))
		}
		rules.Volumes = append(rules.Volumes, pattern)
	}
	return rules
}

func (r storageRules) quota() Quota {
	q := Quota{
		Snapshots:     cmp.Or(r.Max.Snapshots, snapshotsLimit.fallback),
		SnapshotSpace: cmp.Or(r.Max.SnapshotSpace, snapshotSpaceLimit.fallback),
		VolumeSpace:   cmp.Or(r.Max.VolumeSpace, volumeSpaceLimit.fallback),
	}
	if r.NoSnapshots {
		q.Snapshots = 0
	}
	return q
}

func (r storageRules) permitsVolume(name string) bool {
	return slices.ContainsFunc(r.Volumes, func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // the only special character is *
		return matches
	})
}

// parseStorage reads what the job asks of the stores, with no regard to any profile.
func (s Spec) parseStorage(at report) Storage {
	storage := Storage{Snapshot: strings.TrimSpace(s.Snapshot), DiskOnly: s.SnapshotDiskOnly}
	if s.Snapshot != "" {
		at.field("snapshot").about(s.Snapshot).add(CheckSnapshotName(storage.Snapshot))
	}
	if len(s.Setup) > 0 {
		storage.Setup = slices.Clone(s.Setup)
		checkArgs(at.field("setup"), s.Setup)
		if s.Setup[0] == "" {
			at.field("setup").addf(`the program is an empty string: write a command such as ["sh", "-c", "make deps"]`)
		}
	}
	if len(s.Volumes) > MaxVolumes {
		at.field("volume").addf("there are %d, more than the limit of %d", len(s.Volumes), MaxVolumes)
		return storage
	}
	for at, spec := range each(at.field("volume"), s.Volumes) {
		v := spec.parse(at)
		for _, other := range storage.Volumes {
			if other.Name == v.Name {
				at.field("name").addf("%s is mounted twice", quote(v.Name))
			} else if contains(other.Path, v.Path) || contains(v.Path, other.Path) {
				at.field("path").addf("%s overlaps %s, where volume %s is", quote(v.Path), quote(other.Path), quote(other.Name))
			}
		}
		storage.Volumes = append(storage.Volumes, v)
	}
	return storage
}

func (s VolumeSpec) parse(at report) NamedVolume {
	v := NamedVolume{Name: strings.TrimSpace(s.Name), Path: path.Clean(s.Path), Size: volumeSizeLimit.parse(at, s.Size, ParseSize)}
	at.field("name").about(s.Name).add(CheckName(v.Name))
	reserved := append([]string{"/etc", "/run"}, kernelDirs...)
	if !path.IsAbs(v.Path) || printable(v.Path) != v.Path || slices.Contains(reserved, v.Path) || v.Path == "/" ||
		slices.ContainsFunc(kernelDirs, func(dir string) bool { return contains(dir, v.Path) }) {
		at.field("path").about(s.Path).addf(`%s cannot hold a volume: write an absolute path of its own, such as "/data"`, quote(s.Path))
	}
	return v
}

// StorageNamespace returns the namespace whose snapshots and volumes the request means.
func (r Request) StorageNamespace() string { return cmp.Or(r.Namespace, "default") }

func (d decision) storage() Storage {
	s, rules := d.req.Spec.parseStorage(d.at), d.profile.Storage
	s.Namespace, s.Quota = d.req.StorageNamespace(), rules.quota()
	if d.req.Operator && d.profile.Name == "" {
		s.Quota = Quota{snapshotsLimit.most, snapshotSpaceLimit.most, volumeSpaceLimit.most}
		return s
	}
	if rules.NoSnapshots && s.Snapshot != "" {
		d.refuse(d.at.field("snapshot"), "a snapshot", "storage.max_snapshots", "0")
	}
	if rules.NoSnapshots && s.Setup != nil {
		d.refuse(d.at.field("setup"), "a set-up, which is kept as a snapshot,", "storage.max_snapshots", "0")
	}
	var total Size
	for at, v := range each(d.at.field("volume"), s.Volumes) {
		if total += v.Size; !rules.permitsVolume(v.Name) {
			d.refuse(at.field("name").about(v.Name), quote(v.Name), "storage.volumes list", list(rules.Volumes))
		} else if total > s.Quota.VolumeSpace {
			d.refuse(at.field("size"), total.String()+" of volumes", "storage.max_volume_space", s.Quota.VolumeSpace.String())
		}
	}
	return s
}

func (e *explanation) storage() {
	s, most := e.plan.Storage, e.profile.Storage
	if s.Snapshot != "" {
		e.add("snapshot", s.Snapshot, fromJob)
	}
	if s.DiskOnly {
		e.add("snapshot_disk_only", true, fromJob)
	}
	if s.Setup != nil {
		e.add("setup", fmt.Sprintf("%.200q", s.Setup), fromJob)
	}
	e.add("storage.max_snapshots", s.Quota.Snapshots, origin(false, most.NoSnapshots || most.Max.Snapshots != 0))
	e.add("storage.max_snapshot_space", s.Quota.SnapshotSpace, origin(false, most.Max.SnapshotSpace != 0))
	for _, v := range s.Volumes {
		size := "as it is, or " + min(DefaultVolumeSize, s.Quota.VolumeSpace).String() + " if new"
		if v.Size != 0 {
			size = v.Size.String()
		}
		e.add("volume", fmt.Sprintf("%s at %s, %s", v.Name, v.Path, size), fromJob)
	}
	if s.Volumes != nil {
		e.add("storage.max_volume_space", s.Quota.VolumeSpace, origin(false, most.Max.VolumeSpace != 0))
	}
}
