package image

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

const (
	maxArchiveMembers = 10000
	maxArchiveLinks   = 8
)

// fromArchive pulls the output of `docker save`, compressed or not.
func (p *pull) fromArchive(ctx context.Context, file string) (Image, error) {
	f, info, err := openRegular(os.OpenFile, file)
	if err != nil {
		return Image{}, err
	}
	defer f.Close()
	k := key("docker-archive", fileIdentity(info), configFormat)
	if img, ok := p.loadImage(k); ok {
		return img, nil
	}
	j, err := p.lockJob(ctx, k, nil)
	if err != nil {
		return Image{}, err
	}
	defer j.end()
	return p.cached(ctx, k, func() (Image, error) {
		magic := make([]byte, 4)
		if _, err := f.ReadAt(magic, 0); err == nil && (isGzip(magic) || isZstd(magic)) {
			plain, err := scratchFile(j.dir)
			if err != nil {
				return Image{}, err
			}
			defer plain.Close()
			if err := expand(ctx, plain, f); err != nil {
				return Image{}, fmt.Errorf("decompress: %w", err)
			}
			f = plain
		}
		a, err := indexArchive(f)
		if err != nil {
			return Image{}, fmt.Errorf("not a Docker archive: %w", err)
		}
		return p.fromMembers(ctx, a, fileIdentity(info))
	})
}

func expand(ctx context.Context, dst io.WriterAt, src io.Reader) error {
	r, err := decompress(src)
	if err != nil {
		return err
	}
	defer r.Close()
	_, err = io.Copy(io.NewOffsetWriter(dst, 0), newDigestReader(ctx, r, nil))
	return err
}

func (p *pull) fromMembers(ctx context.Context, a archive, origin string) (Image, error) {
	var images tarball.Manifest
	if _, err := a.document("manifest.json", &images); err != nil {
		return Image{}, fmt.Errorf("not the output of `docker save`: %w", err)
	}
	if len(images) != 1 {
		var tags []string
		for _, img := range images {
			tags = append(tags, img.RepoTags...)
		}
		return Image{}, fmt.Errorf("the archive holds %d images %q; save exactly one", len(images), tags)
	}
	var config configFile
	id, err := a.document(images[0].Config, &config)
	if err != nil {
		return Image{}, err
	}
	if err := config.check(len(images[0].Layers)); err != nil {
		return Image{}, err
	}
	var blobs []*blob
	for i, name := range images[0].Layers {
		r, err := a.open(name)
		if err != nil {
			return Image{}, err
		}
		blobs = append(blobs, &blob{
			origin: origin, diffID: config.RootFS.DiffIDs[i], size: r.Size(),
			open: func(context.Context, string) (io.ReadCloser, error) { return io.NopCloser(r), nil },
		})
	}
	layers, err := p.assemble(ctx, blobs)
	return Image{Digest: id, Layers: layers, Config: config.run()}, err
}

// An archive gives the members of a tar file by their names, rooted at a slash.
type archive map[string]member

type member struct {
	contents *io.SectionReader
	link     string // docker save links a repeated layer to its first copy
}

func indexArchive(f *os.File) (archive, error) {
	a := archive{}
	err := tarfile.Each(f, maxArchiveMembers, func(h *tar.Header, _ io.Reader) error {
		switch name := path.Join("/", h.Name); {
		case len(name)+len(h.Linkname) > tarfile.MaxName: // no part of an image, and not worth the memory
		case h.Typeflag == tar.TypeReg:
			offset, err := f.Seek(0, io.SeekCurrent)
			if err != nil {
				return err
			}
			a[name] = member{contents: io.NewSectionReader(f, offset, h.Size)}
		case h.Typeflag == tar.TypeSymlink:
			a[name] = member{link: path.Join(path.Dir(name), h.Linkname)}
		case h.Typeflag == tar.TypeLink:
			a[name] = member{link: path.Join("/", h.Linkname)}
		}
		return nil
	})
	return a, err
}

func (a archive) open(name string) (*io.SectionReader, error) {
	m := a[path.Join("/", name)]
	for range maxArchiveLinks {
		if m.contents != nil {
			return io.NewSectionReader(m.contents, 0, m.contents.Size()), nil
		}
		m = a[m.link]
	}
	return nil, fmt.Errorf("the archive has no file %q", name)
}

// document decodes a member into v and returns its digest.
func (a archive) document(name string, v any) (string, error) {
	r, err := a.open(name)
	if err != nil {
		return "", err
	}
	digest, err := readDocument(r, v)
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return digest.String(), nil
}
