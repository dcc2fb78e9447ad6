// Package internal_test holds every package of the module to the import rules in
// docs/architecture.md.
package internal_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/paddock-sandbox/paddock/"

// layers lists the layers from the top down. A layer is some directories with all that
// is below them, and a package belongs to the one that names it most closely. It may
// import from its own directory and from lower layers.
var layers = [][]string{
	{"cmd", "e2e", "tools", "internal/formats"},
	{"driver", "internal/app"},
	{"internal/client"},
	{"internal/node"},
	{"policy", "internal/supervisor", "internal/gateway", "internal/guest"},
	{"internal/sandbox"},
	{"internal/store", "vault"},
	{"internal/proto"},
	{"internal/files", "policy/plan"},
	{"ebpf", "policy/internal"},
	{"internal/sys", "jobs", "templates"},
}

// testSupport is outside the layers. Only tests and e2e may import it.
const testSupport = "internal/testutil"

var hcl = []string{"github.com/hashicorp/hcl", "github.com/zclconf/go-cty"}

// ourHCL is for the packages that reach Vault. Vault's client library links version 1 of
// HCL, so they can be kept only from the version in which policies are written.
var ourHCL = []string{"github.com/hashicorp/hcl/v2", "github.com/zclconf/go-cty"}

// never lists what the packages in a directory must not link, even through others.
var never = map[string][]string{
	"internal/supervisor":    append([]string{"internal/node", "internal/client", "internal/app", "internal/gateway"}, ourHCL...),
	"internal/gateway":       append([]string{"internal/store", "internal/supervisor"}, hcl...),
	"cmd/paddock-gateway":    append([]string{"internal/store", "internal/supervisor"}, hcl...),
	"internal/guest":         append([]string{"policy", "internal/store"}, hcl...),
	"cmd/paddock-guest":      append([]string{"policy", "internal/store"}, hcl...),
	"cmd/paddock-supervisor": append([]string{"internal/node", "internal/client", "internal/app", "internal/gateway"}, ourHCL...),
	"internal/sandbox":       ourHCL,
	"internal/node/trial":    {"internal/sandbox", "internal/node", "internal/supervisor"},
	"internal/store":         hcl,
	"internal/proto":         hcl,
	"policy/plan":            hcl,
	"vault":                  ourHCL,
}

// A pkg is a package of the module, without its tests. Paths in the module are relative to it.
type pkg struct {
	ImportPath, Dir        string
	GoFiles, Imports, Deps []string
}

func listPackages(t *testing.T) []pkg {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", "list", "-e", "-buildvcs=false", "-tags=e2e,slow", "-json=ImportPath,Dir,GoFiles,Imports,Deps", module+"...")
	cmd.Stderr = t.Output()
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("list the packages: %v", err)
	}
	var packages []pkg
	decoder := json.NewDecoder(bytes.NewReader(bytes.ReplaceAll(output, []byte(`"`+module), []byte(`"`))))
	for decoder.More() {
		var p pkg
		if err := decoder.Decode(&p); err != nil {
			t.Fatalf("read the list of packages: %v", err)
		}
		// Go reuses a test's result until something that the test itself opened has changed.
		if _, err := os.ReadDir(p.Dir); err != nil {
			t.Fatal(err)
		}
		if len(p.GoFiles) > 0 {
			packages = append(packages, p)
		}
	}
	return packages
}

func within(path, dir string) bool { return path == dir || strings.HasPrefix(path, dir+"/") }

// layerOf returns the directory that places a package, or "", and the depth of its layer.
func layerOf(path string) (dir string, depth int) {
	for i, layer := range layers {
		for _, candidate := range layer {
			if within(path, candidate) && len(candidate) > len(dir) {
				dir, depth = candidate, i
			}
		}
	}
	return dir, depth
}

func TestImportsGoDown(t *testing.T) {
	for _, p := range listPackages(t) {
		if within(p.ImportPath, testSupport) {
			continue
		}
		dir, depth := layerOf(p.ImportPath)
		if dir == "" {
			t.Errorf("%s is in no layer: move it into one", p.ImportPath)
			continue
		}
		for _, imported := range p.Imports {
			if within(imported, testSupport) && dir != "e2e" {
				t.Errorf("%s imports %s, which is for tests", p.ImportPath, imported)
			}
			otherDir, otherDepth := layerOf(imported)
			if otherDir == "" || otherDir == dir || otherDepth > depth {
				continue
			}
			t.Errorf("%s imports %s, which is not in a lower layer: move what they share down", p.ImportPath, imported)
		}
	}
}

func TestForbiddenPackagesAreNotLinked(t *testing.T) {
	packages := listPackages(t)
	for dir, forbidden := range never {
		checked := false
		for _, p := range packages {
			if !within(p.ImportPath, dir) {
				continue
			}
			checked = true
			for _, other := range forbidden {
				if i := slices.IndexFunc(p.Deps, func(dep string) bool { return within(dep, other) }); i >= 0 {
					t.Errorf("%s must not link %s, directly or through another package", p.ImportPath, p.Deps[i])
				}
			}
		}
		if !checked {
			t.Errorf("there is a rule for %s, which has no package", dir)
		}
	}
}
