package image

import (
	"archive/tar"
	"os"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
)

// Keys have the format in them, so no release finds a file of another. Those of its own it must read.
func TestACacheOfThisFormatOpens(t *testing.T) {
	s := NewStore(t.TempDir())
	check(t, os.CopyFS(s.dir, os.DirFS("testdata/cache-"+format)))
	img, ok := s.loadImage("52b14521c8218115e83e217510e8a4dab51095e92ad1e280fde7bbd930b17774")
	if !ok || len(img.Layers) != 1 || img.Config.Cmd[0] != "/bin/sh" || len(img.Config.Env) != 1 || img.Layers[0] != s.path(layersDir, key(img.Digest)+layerSuffix) {
		t.Fatalf("the image is %+v", img)
	}
	outline := must(os.Open(outlinePath(img.Layers[0])))
	defer outline.Close()
	if root := must(layer.ReadOutline(outline)); root.Type != tar.TypeDir || len(root.Children) != 1 || root.Children["file"].Type != tar.TypeReg {
		t.Errorf("the outline is %+v", root)
	}
}
