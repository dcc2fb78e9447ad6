package sandbox

import (
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An Outline is all that a supervisor knows while it prepares: how large a sandbox is and what
// it is made of, but not whose it is or what it runs. A spare fits any config with its outline.
type Outline struct {
	Host Host
	// Attached is set if the sandbox ends with its starter.
	Attached bool
	// Plan has only the fields that [Manifest.outline] lists. Preparing must read no other.
	Plan plan.Plan
	// CPUSet and Network are the config's.
	CPUSet, Network string
	// Alloc is the value of AllocVariable, if the supervisor needs that.
	Alloc string

	// Image has no layers unless the machine can be prepared too. It has no config.
	Image image.Image
	// Snapshot is the digest of the snapshot that has some of the layers, if one does.
	Snapshot string
}

// HasMachine reports whether the first machine can be prepared from o.
func (o Outline) HasMachine() bool { return o.Image.Layers != nil }

func (m Manifest) outline() Outline {
	p := m.Plan
	o := Outline{
		Host: m.Host, Attached: m.Lifetime == Attached, CPUSet: m.CPUSet, Network: m.Network,
		Plan: plan.Plan{
			Isolation: p.Isolation, Privileged: p.Privileged, Audit: plan.Audit{Level: p.Audit.Level},
			Limits: plan.Limits{CPUs: p.Limits.CPUs, BurstCPUs: p.Limits.BurstCPUs, Memory: p.Limits.Memory, Disk: p.Limits.Disk, Pids: p.Limits.Pids},
		},
	}
	if m.GroupPorts != nil {
		o.Alloc = m.Labels[record.LabelAlloc]
	}
	// A VM would hold its memory, and a volume or a kept disk is locked for one task.
	if p.Isolation != plan.Namespace || m.Restore != "" || m.Kept != nil || len(p.Storage.NamedVolumes) > 0 {
		return o
	}
	o.Image = image.Image{Digest: m.Image.Digest, Layers: m.Image.Layers, Mounts: m.Image.Mounts}
	if m.From != nil {
		o.Snapshot = m.From.Digest
	}
	return o
}
