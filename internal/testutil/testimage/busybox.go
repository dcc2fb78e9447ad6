package testimage

import (
	"archive/tar"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Busybox returns an image of the host's static busybox, with every applet in /bin
// and the users root and agent (1000). Its command is sh.
func Busybox() (v1.Image, error) {
	path, err := exec.LookPath("busybox")
	if err != nil || needsLibraries(path) {
		return nil, fmt.Errorf("no static busybox on PATH: install the package busybox-static")
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	applets, err := exec.Command(path, "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("list the applets of %s: %w", path, err)
	}
	files := []File{
		{Name: "bin", Type: tar.TypeDir},
		{Name: "bin/busybox", Body: string(program), Mode: 0o755},
		{Name: "etc", Type: tar.TypeDir},
		{Name: "etc/passwd", Body: "root:x:0:0:root:/root:/bin/sh\nagent:x:1000:1000:agent:/home/agent:/bin/sh\n"},
		{Name: "etc/group", Body: "root:x:0:\nagent:x:1000:\n"},
		{Name: "home", Type: tar.TypeDir},
		{Name: "home/agent", Type: tar.TypeDir, UID: 1000, GID: 1000},
		{Name: "root", Type: tar.TypeDir, Mode: 0o700},
		{Name: "tmp", Type: tar.TypeDir, Mode: 0o1777},
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			files = append(files, File{Name: "bin/" + applet, Type: tar.TypeSymlink, Link: "busybox"})
		}
	}
	layer, err := Layer(files...)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
			Cmd: []string{"sh"},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// needsLibraries reports whether path is an ELF file that names shared libraries.
func needsLibraries(path string) bool {
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	libraries, _ := f.ImportedLibraries()
	return len(libraries) > 0
}
