package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/initramfs"
)

const builtinList = "modules.builtin"

// moduleFiles returns the named modules and all that they depend on, decompressed,
// and named so that each sorts after its dependencies.
func (k Kernel) moduleFiles(names []string) ([]initramfs.File, error) {
	if k.Modules == "" {
		return nil, nil
	}
	r, err := newResolver(k.Modules)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		name, optional := strings.CutSuffix(name, "?")
		if optional && r.paths[moduleName(name)] == "" {
			continue
		}
		if err := r.add(name); err != nil {
			return nil, err
		}
	}
	width := max(2, len(fmt.Sprint(len(r.files))))
	for i := range r.files {
		r.files[i].Name = fmt.Sprintf("modules/%0*d-%s.ko", width, i, r.files[i].Name)
	}
	return r.files, nil
}

// A resolver reads dependencies from the modules themselves, since a package that
// was unpacked rather than installed has no modules.dep.
type resolver struct {
	dir   string
	paths map[string]string // of loadable modules, by name
	have  map[string]bool   // built in, or already added
	files []initramfs.File
}

func newResolver(dir string) (*resolver, error) {
	r := &resolver{dir: dir, paths: map[string]string{}, have: map[string]bool{}}
	builtin, err := os.ReadFile(filepath.Join(dir, builtinList))
	if err != nil {
		return nil, err
	}
	for path := range strings.FieldsSeq(string(builtin)) {
		r.have[moduleName(path)] = true
	}
	return r, fs.WalkDir(os.DirFS(dir), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() && strings.Contains(d.Name(), ".ko") {
			r.paths[moduleName(path)] = filepath.Join(dir, path)
		}
		return err
	})
}

func (r *resolver) add(name string) error {
	name = moduleName(name)
	if r.have[name] {
		return nil
	}
	r.have[name] = true
	path, ok := r.paths[name]
	if !ok {
		return fmt.Errorf("module %s is neither built in nor under %s; install the kernel's other module packages, or use the kernel from `make setup`", name, r.dir)
	}
	data, depends, err := readModule(path)
	if err != nil {
		return fmt.Errorf("read module %s: %w", path, err)
	}
	for _, dep := range depends {
		if err := r.add(dep); err != nil {
			return fmt.Errorf("for %s: %w", name, err)
		}
	}
	r.files = append(r.files, initramfs.File{Name: name, Mode: 0o644, Data: data})
	return nil
}

// moduleName turns a module's file or name into the kernel's own spelling.
func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".")
	return strings.ReplaceAll(name, "-", "_")
}

func readModule(path string) (data []byte, depends []string, err error) {
	packed, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	r, err := decompressor(packed)
	if err != nil {
		return nil, nil, err
	}
	defer r.Close()
	if data, err = io.ReadAll(io.LimitReader(r, maxUnpacked+1)); err != nil {
		return nil, nil, err
	}
	if len(data) > maxUnpacked {
		return nil, nil, fmt.Errorf("it unpacks to more than %d MiB", maxUnpacked>>20)
	}
	e, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, nil, err
	}
	section := e.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return nil, nil, err
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			depends = strings.Split(list, ",")
		}
	}
	return data, depends, nil
}
