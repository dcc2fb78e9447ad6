package client

import (
	"context"
	"io"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An Image is a built image, in the store of one node.
type Image struct {
	control.Image
	// Node is the ID of its node, on Nomad.
	Node string `json:"node,omitempty"`
}

// Ref returns what names the image in a spec.
func (i Image) Ref() string { return plan.BuiltImage(i.Name) }

// An ImageStore is a backend that can list built images.
type ImageStore interface {
	Images(ctx context.Context, namespace string) ([]Image, error)
}

// Images returns a namespace's built images, newest first. If some cannot be read, it returns the
// others with the error. On Nomad it asks the record servers, and the error is [ErrNoRecordServer] if there is none.
func (c *Client) Images(ctx context.Context, namespace string) ([]Image, error) {
	store, ok := c.backend.(ImageStore)
	if !ok {
		return nil, nil
	}
	images, err := store.Images(ctx, namespace)
	slices.SortFunc(images, func(a, b Image) int { return b.CreatedAt.Compare(a.CreatedAt) })
	return images, err
}

// NodeWithImage returns the ID of the Nomad node that last built the image of a reference,
// or nothing if that is not known.
func (c *Client) NodeWithImage(ctx context.Context, namespace, ref string) string {
	name, err := plan.ImageSnapshot(ref)
	if err != nil || c.SnapshotStore() != nil {
		return ""
	}
	images, _ := c.Images(ctx, namespace) // without an answer, Nomad chooses
	if i := slices.IndexFunc(images, func(img Image) bool { return img.Name == name }); i >= 0 {
		return images[i].Node
	}
	return ""
}

var _ ImageStore = (*cluster)(nil)

func (c *cluster) Images(ctx context.Context, namespace string) (all []Image, err error) {
	byNode, err := listByNode[control.Image](ctx, c, records.ListImages, namespace)
	for node, found := range byNode {
		for _, img := range found {
			all = append(all, Image{img, node})
		}
	}
	return all, err
}

// FindImage describes a built image or a step that the sandbox's namespace has on its node.
func (s *Sandbox) FindImage(ctx context.Context, name string) (control.Image, error) {
	return call(ctx, s, control.FindImage, name)
}

// SaveImage keeps an image in the store of the sandbox's node.
func (s *Sandbox) SaveImage(ctx context.Context, req control.SaveImageRequest) (control.Image, error) {
	return call(ctx, s, control.SaveImage, req)
}

// LockImage waits for the node's lock on the name of an image or a step. The lock lasts
// until it is closed, or the sandbox or its connection ends.
func (s *Sandbox) LockImage(ctx context.Context, name string) (io.Closer, error) {
	conn, err := s.Connect(ctx)
	if err != nil {
		return nil, err
	}
	_, stream, err := control.LockImage.Open(ctx, conn, name)
	if err != nil {
		return nil, err
	}
	return stream, nil
}
