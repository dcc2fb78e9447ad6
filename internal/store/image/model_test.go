package image

import (
	"archive/tar"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"strings"
	"testing"
)

// model applies layers one entry at a time to a single flat tree, as the OCI image
// specification describes.
func model(layers []files) listing {
	tree := listing{}
	removeBelow := func(dir string) {
		maps.DeleteFunc(tree, func(p, _ string) bool { return dir == "." || strings.HasPrefix(p, dir+"/") })
	}
	isDir := func(p string) bool { return strings.HasPrefix(tree[p], "d") }
	for _, entries := range layers {
		for _, f := range entries { // whiteouts come first, wherever they stand
			if target, ok := strings.CutPrefix(path.Base(f.Name), ".wh."); target == ".wh..opq" {
				removeBelow(path.Dir(f.Name))
			} else if ok {
				delete(tree, path.Join(path.Dir(f.Name), target))
				removeBelow(path.Join(path.Dir(f.Name), target))
			}
		}
		for _, f := range entries {
			for p := path.Dir(f.Name); p != "."; p = path.Dir(p) {
				if !isDir(p) {
					tree[p] = plainDir
				}
			}
			if strings.Contains(f.Name, ".wh.") {
				continue
			}
			if f.Type != tar.TypeDir {
				removeBelow(f.Name)
			}
			switch f.Type {
			case tar.TypeDir:
				tree[f.Name] = describe('d', f.Mode, f.UID, 0, "", f.Xattrs)
			case tar.TypeLink:
				tree[f.Name] = tree[f.Link]
			case tar.TypeSymlink:
				tree[f.Name] = describe('L', 0o777, f.UID, 0, f.Link, nil)
			default:
				tree[f.Name] = describe('-', f.Mode, f.UID, 0, f.Body, f.Xattrs)
			}
		}
	}
	return tree
}

// randomLayer returns a valid layer over so few names that its entries often collide.
func randomLayer(r *rand.Rand) files {
	var entries files
next:
	for range r.IntN(8) {
		f := file{Mode: []int64{0o755, 0o700, 0o1777}[r.IntN(3)], UID: r.IntN(2)}
		for range 1 + r.IntN(3) {
			f.Name = path.Join(f.Name, string(rune('a'+r.IntN(3))))
		}
		sofar := model([]files{entries})
		for p := path.Dir(f.Name); p != "."; p = path.Dir(p) {
			if sofar[p] != "" && sofar[p][0] != 'd' {
				continue next
			}
		}
		if r.IntN(4) == 0 {
			f.Xattrs = map[string]string{"user.n": strings.Repeat("x", r.IntN(150))}
		}
		switch kind := r.IntN(12); {
		case kind < 4:
			f.Type = tar.TypeDir
		case kind < 6:
			f.Name = path.Join(path.Dir(f.Name), ".wh."+path.Base(f.Name))
		case kind == 6 && (path.Dir(f.Name) != "." || r.IntN(8) == 0):
			f.Name = path.Join(path.Dir(f.Name), ".wh..wh..opq")
		case kind == 7:
			f.Type, f.Link = tar.TypeSymlink, strings.Repeat("t", 1+r.IntN(100))
		case kind == 8 && len(entries) > 0:
			f.Type, f.Link = tar.TypeLink, entries[r.IntN(len(entries))].Name
			if sofar[f.Link] == "" || sofar[f.Link][0] == 'd' || strings.HasPrefix(f.Link, f.Name+"/") {
				continue
			}
		default:
			f.Body = fmt.Sprint(r.Int())
		}
		entries = append(entries, f)
	}
	return entries
}

func TestRandomImagesMatchTheModel(t *testing.T) {
	s := NewStore(t.TempDir())
	for seed := range uint64(40) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			count := 1 + r.IntN(5)
			if seed%4 == 0 {
				count += MaxLayers - 2 + r.IntN(4)
			}
			var layers []files
			for i := range count {
				if i > 0 && r.IntN(8) == 0 {
					layers = append(layers, layers[r.IntN(i)])
				} else {
					layers = append(layers, randomLayer(r))
				}
			}
			wantTree(t, mustPull(t, s, layoutOf(t, imageOf(layers...))), model(layers))
			if t.Failed() {
				t.Logf("layers: %+v", layers)
			}
		})
	}
}
