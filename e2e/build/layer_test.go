//go:build e2e

package build_test

import (
	"archive/tar"
	"encoding/json"
	"io"
	"os"
	"path"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// layerOf returns the names in the last layer of a snapshot.
func layerOf(t *testing.T, v target.Target, name string) (names []string) {
	t.Helper()
	var manifest snapshot.Manifest
	must(t, json.Unmarshal([]byte(v.Do(t, "snapshot inspect", "--json", name).Want(0).Stdout), &manifest))
	f, err := os.Open(manifest.Disk.Changes[len(manifest.Disk.Changes)-1].Archive)
	must(t, err)
	defer f.Close()
	plain, err := zstd.NewReader(f)
	must(t, err)
	defer plain.Close()
	must(t, tarfile.Each(plain, tarfile.NoLimit, func(h *tar.Header, _ io.Reader) error {
		if path.Base(h.Name) != ".wh..wh..opq" { // which some kernels give every new directory
			names = append(names, path.Clean(h.Name))
		}
		return nil
	}))
	return names
}
