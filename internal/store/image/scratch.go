package image

import (
	"bytes"
	"context"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
)

// fromScratch pulls the image with no files, which has one empty layer.
func (p *pull) fromScratch(ctx context.Context) (Image, error) {
	k := key("scratch")
	j, err := p.lockJob(ctx, k, nil)
	if err != nil {
		return Image{}, err
	}
	defer j.end()
	return p.cached(ctx, k, func() (Image, error) {
		digest, _, err := v1.SHA256(new(bytes.Buffer))
		if err != nil {
			return Image{}, err
		}
		path, err := p.convert(ctx, j, func(*layer.Builder) (string, error) { return p.variant(k), nil })
		return Image{Digest: digest.String(), Layers: []string{path}}, err
	})
}
