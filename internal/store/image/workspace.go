package image

import (
	"os"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
)

// A Workspace describes a layer that holds a local workspace.
type Workspace struct {
	// Baseline is the SHA-256 of its baseline.
	Baseline string `json:"baseline"`
	// Warning says what it lacks that its user may expect.
	Warning string `json:"warning,omitempty"`
}

// HasWorkspace reports whether the image's last layer is a workspace's.
func (img Image) HasWorkspace() bool { return img.Workspace != Workspace{} }

// WithWorkspace returns the image with a workspace's layer on top.
func (img Image) WithWorkspace(file string, w Workspace) Image {
	img.Layers, img.Workspace = append(slices.Clone(img.Layers), file), w
	return img
}

// WithoutWorkspace undoes WithWorkspace, if that made the image.
func (img Image) WithoutWorkspace() Image {
	if img.HasWorkspace() {
		img.Layers, img.Workspace = slices.Clip(img.Layers[:len(img.Layers)-1]), Workspace{}
	}
	return img
}

// PeekFile returns a small file as the topmost layer with that name has it, or else nothing.
// It follows no link and knows no opaque directory, so a sandbox may see another.
func (img Image) PeekFile(name string) ([]byte, error) {
	for _, path := range slices.Backward(img.Layers) {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		content, found := layer.ReadFile(f, name)
		_ = f.Close() // it was only read
		if found {
			return content, nil
		}
	}
	return nil, nil
}
