// Package testimage makes small container images from the host's own programs, for
// tests and the demo. It needs no registry and no network.
package testimage

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// A File is one entry of a layer.
type File struct {
	Name, Body, Link string
	Type             byte  // a tar type flag; zero is a regular file
	Mode             int64 // zero is 0755 for a directory and 0644 otherwise; see NoAccess
	UID, GID         int
	Xattrs           map[string]string
}

// NoAccess is the Mode of a file with no permission bits.
const NoAccess = -1

// Layer returns an uncompressed layer of exactly these entries, in this order.
func Layer(files ...File) (v1.Layer, error) {
	var b builder
	for _, f := range files {
		if err := b.add(f, time.Unix(1700000000, 0)); err != nil {
			return nil, err
		}
	}
	return b.layer()
}

// WriteLayout makes dir an OCI layout whose only image is img.
func WriteLayout(dir string, img v1.Image) error {
	path, err := layout.Write(dir, empty.Index)
	if err == nil {
		err = path.AppendImage(img)
	}
	if err != nil {
		return fmt.Errorf("write image layout %s: %w", dir, err)
	}
	return nil
}

// A builder collects a layer in memory. Its zero value is an empty layer.
type builder struct {
	buf bytes.Buffer
}

func (b *builder) add(f File, modified time.Time) error {
	h := &tar.Header{
		Typeflag: cmp.Or(f.Type, tar.TypeReg), Name: f.Name, Linkname: f.Link, Size: int64(len(f.Body)),
		Mode: f.Mode, Uid: f.UID, Gid: f.GID, ModTime: modified.Truncate(time.Second),
		PAXRecords: map[string]string{},
	}
	switch {
	case f.Mode == NoAccess:
		h.Mode = 0
	case f.Mode == 0 && f.Type == tar.TypeDir:
		h.Mode = 0o755
	case f.Mode == 0:
		h.Mode = 0o644
	}
	for name, value := range f.Xattrs {
		h.PAXRecords["SCHILY.xattr."+name] = value
	}
	w := tar.NewWriter(&b.buf)
	if err := w.WriteHeader(h); err != nil {
		return fmt.Errorf("add %s: %w", f.Name, err)
	}
	if _, err := io.WriteString(w, f.Body); err != nil {
		return fmt.Errorf("add %s: %w", f.Name, err)
	}
	return w.Flush()
}

func (b *builder) layer() (v1.Layer, error) {
	if err := tar.NewWriter(&b.buf).Close(); err != nil {
		return nil, err
	}
	return static.NewLayer(b.buf.Bytes(), types.OCIUncompressedLayer), nil
}
