package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// refName is the annotation by which a layout names its images.
const refName = "org.opencontainers.image.ref.name"

// A layout is an OCI layout directory. No link in it is followed out of it.
type layout struct{ root *os.Root }

// fromLayout pulls DIR[:TAG].
func (p *pull) fromLayout(ctx context.Context, ref string) (Image, error) {
	dir, tag, _ := strings.Cut(ref, ":")
	root, err := os.OpenRoot(dir)
	if err != nil {
		return Image{}, err
	}
	defer root.Close()
	l := layout{root}
	digest, err := l.find(tag)
	if err != nil {
		return Image{}, err
	}
	// The same path and digest in a new directory must show that it has the layers.
	info, err := root.Stat(blobPath(digest))
	if err != nil {
		return Image{}, fmt.Errorf("manifest %s: %w", digest, err)
	}
	return p.cached(ctx, key("oci", fileIdentity(info), digest.String(), configFormat), func() (Image, error) {
		return p.fromRepository(ctx, l, digest)
	})
}

// find returns the digest of the image with a tag, or of the only image.
func (l layout) find(tag string) (v1.Hash, error) {
	f, _, err := openRegular(l.root.OpenFile, "index.json")
	if err != nil {
		return v1.Hash{}, fmt.Errorf("not an OCI layout: %w", err)
	}
	defer f.Close()
	var index manifest
	if _, err := readDocument(f, &index); err != nil {
		return v1.Hash{}, fmt.Errorf("index.json: %w", err)
	}
	var tags []string
	var found []v1.Descriptor
	for _, d := range index.Manifests {
		name := d.Annotations[refName]
		if name != "" {
			tags = append(tags, name)
		}
		if tag == "" || name == tag || strings.HasSuffix(name, ":"+tag) {
			found = append(found, d)
		}
	}
	// Several entries are one image if they are its tags, or its platforms.
	another := func(d v1.Descriptor) bool {
		return d.Digest != found[0].Digest && (d.Platform == nil || d.Annotations[refName] != found[0].Annotations[refName])
	}
	switch {
	case len(index.Manifests) == 0:
		return v1.Hash{}, errors.New("the layout holds no image")
	case len(found) == 0:
		return v1.Hash{}, fmt.Errorf("the layout has no tag %q; its tags are %q", tag, tags)
	case slices.ContainsFunc(found, another):
		return v1.Hash{}, fmt.Errorf("the layout holds several images; choose one with oci:DIR:TAG from the tags %q", tags)
	}
	return choosePlatform(found)
}

func blobPath(digest v1.Hash) string { return "blobs/" + digest.Algorithm + "/" + digest.Hex }

func (l layout) document(_ context.Context, _ string, digest v1.Hash) (io.ReadCloser, error) {
	f, _, err := openRegular(l.root.OpenFile, blobPath(digest))
	return f, err
}

func (l layout) layer(d v1.Descriptor) (*blob, error) {
	f, info, err := openRegular(l.root.OpenFile, blobPath(d.Digest))
	if err != nil {
		return nil, err
	}
	f.Close()
	return &blob{
		origin: fileIdentity(info), digest: d.Digest, size: info.Size(),
		open: func(ctx context.Context, _ string) (io.ReadCloser, error) { return l.document(ctx, "blobs", d.Digest) },
	}, nil
}

// openRegular opens a regular file for reading, and does not hang on a named pipe.
func openRegular(open func(string, int, fs.FileMode) (*os.File, error), name string) (*os.File, fs.FileInfo, error) {
	f, err := open(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", name)
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return f, info, nil
}

// fileIdentity identifies a local file as it is now. Its owner cannot set ctime back.
func fileIdentity(info fs.FileInfo) string {
	st := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(st.Dev, st.Ino, st.Size, st.Mode, st.Uid, st.Gid, st.Mtim.Nano(), st.Ctim.Nano())
}
