package snapshot

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// ImageID is a digest of the files of the source's image, and of the reference that it is judged by.
func (s Source) ImageID() string {
	facts := []string{s.Plan.Image, s.Image.Digest}
	for _, change := range s.Image.Changes {
		facts = append(facts, change.DiffID)
	}
	return fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%q", facts)))
}

// AsImage describes a snapshot that has a disk as the result of a build.
func (m *Manifest) AsImage() control.Image {
	return control.Image{
		Name: m.Name, ID: Source{Plan: m.Plan, Image: *m.Disk}.ImageID(), Base: m.Plan.Image,
		Config: m.Disk.Config, HasMemory: m.HasMemory(), Isolation: m.Plan.Isolation, CreatedAt: m.CreatedAt,
	}
}

// Images describes the built images of a namespace.
func (s *Store) Images(namespace string) (images []control.Image, err error) {
	entries, err := s.List()
	for _, e := range entries {
		if e.Namespace == namespace && strings.HasPrefix(e.Name, plan.ImagePrefix) && e.Problem == "" && e.Disk != nil {
			img := e.AsImage()
			img.Size = e.Size
			images = append(images, img)
		}
	}
	return images, err
}

// AddMemoryOf gives the draft the memory of another snapshot of the same image, if that has any.
func (d *Draft) AddMemoryOf(other *Snapshot) error {
	d.Shape = other.Shape
	return linkTree(other.MachineDir(), d.MachineDir())
}
