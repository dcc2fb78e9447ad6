package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/store/image"
)

// pristineDir has the memory of a snapshot's [Pristine].
const pristineDir = "pristine"

// Pristine is what a sandbox started from before any agent had run in it or in its ancestors.
// Its verifiers start from that. A snapshot has its own links to these files, so they outlive
// the image cache and the snapshot that they came from.
type Pristine struct {
	Image image.Image `json:"image"`
	// Machine is the directory of the memory on top of Image, if there is any. Disk is then
	// the same state as files alone, if that was saved too.
	Machine string       `json:"machine,omitempty"`
	Disk    *image.Image `json:"disk,omitempty"`

	// Workspace and Baseline are the path and the SHA-256 of the first agent's baseline, if it had one.
	Workspace string `json:"workspace,omitempty"`
	Baseline  string `json:"baseline,omitempty"`
	// Prepared says that a set-up may have changed the workspace since its baseline was saved.
	Prepared bool `json:"prepared,omitempty"`
}

// PristineFor returns what the verifiers of a sandbox that starts from the snapshot, with its
// memory or without, start from. It is nil if no agent has run, so that the snapshot itself will do.
func (m *Manifest) PristineFor(memory bool) *Pristine {
	switch p := m.Pristine; {
	case p == nil && (m.Kind() == Fork || m.Plan.Verifier != nil): // an earlier release saved none
		return &Pristine{Image: m.Image}
	case p != nil && p.Disk != nil && !memory:
		return &Pristine{Image: *p.Disk, Workspace: p.Workspace, Baseline: p.Baseline, Prepared: p.Prepared}
	}
	return m.Pristine
}

// in returns p as it is with its files in the snapshot at dir.
func (p *Pristine) in(dir string) *Pristine {
	if p == nil {
		return nil
	}
	moved := *p
	moved.Image = relocate(p.Image, dir)
	if p.Disk != nil {
		moved.Disk = new(relocate(*p.Disk, dir))
	}
	if p.Machine != "" {
		moved.Machine = filepath.Join(dir, pristineDir)
	}
	return &moved
}

// linkInto links p's files into the snapshot at dir.
func (p *Pristine) linkInto(dir string) (err error) {
	if p == nil {
		return nil
	}
	files := p.Image.Files()
	if p.Disk != nil {
		files = append(files, p.Disk.Files()...)
	}
	for _, path := range files {
		err = errors.Join(err, linkOrCopy(path, filepath.Join(dir, layersDir, filepath.Base(path))))
	}
	if err != nil || p.Machine == "" {
		return err
	}
	return linkTree(p.Machine, filepath.Join(dir, pristineDir))
}

// linkTree links the files below one directory into another.
func linkTree(from, to string) error {
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return os.MkdirAll(filepath.Join(to, name), 0o755)
		}
		return linkOrCopy(filepath.Join(from, name), filepath.Join(to, name))
	})
}
