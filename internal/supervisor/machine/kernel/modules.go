package kernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/initramfs"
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
	// algorithms maps each alias of a crypto module to the module's name. It is read when first needed.
	algorithms map[string]string
	files      []initramfs.File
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
		return fmt.Errorf("module %s is neither built in nor under %s; install the kernel's other module packages, or use the kernel that comes with Paddock", name, r.dir)
	}
	m, err := readModule(path)
	if err != nil {
		return fmt.Errorf("read module %s: %w", path, err)
	}
	soft, err := r.providers(m.softDepends)
	if err != nil {
		return fmt.Errorf("for %s: %w", name, err)
	}
	for _, dep := range slices.Concat(soft, m.depends) {
		if err := r.add(dep); err != nil {
			return fmt.Errorf("for %s: %w", name, err)
		}
	}
	r.files = append(r.files, initramfs.File{Name: name, Mode: 0o644, Data: m.data})
	return nil
}

// providers returns the loadable modules that satisfy soft dependencies. One that no
// module provides is either built in or optional, and is left out.
func (r *resolver) providers(softDepends []string) ([]string, error) {
	var names []string
	for _, wanted := range softDepends {
		name := moduleName(wanted)
		if r.paths[name] != "" {
			names = append(names, name)
			continue
		}
		if err := r.readAlgorithms(); err != nil {
			return nil, err
		}
		if provider, ok := r.algorithms[name]; ok {
			names = append(names, provider)
		}
	}
	return names, nil
}

// readAlgorithms reads the aliases by which filesystems ask for checksums, such as ext4
// for crc32c. It reads only the generic implementations, which load on any processor.
func (r *resolver) readAlgorithms() error {
	if r.algorithms != nil {
		return nil
	}
	r.algorithms = map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(r.paths)) {
		path := r.paths[name]
		if filepath.Dir(path) != filepath.Join(r.dir, "kernel", "crypto") {
			continue
		}
		m, err := readModule(path)
		if err != nil {
			return fmt.Errorf("read module %s: %w", path, err)
		}
		for _, alias := range m.aliases {
			r.algorithms[moduleName(alias)] = name
		}
	}
	return nil
}

// moduleName turns a module's file or name into the kernel's own spelling.
func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".")
	return strings.ReplaceAll(name, "-", "_")
}

// A loadable is a decompressed module, with what its .modinfo section says.
type loadable struct {
	data    []byte
	depends []string
	// softDepends are the names or aliases that modprobe would load first, if it found them.
	softDepends []string
	aliases     []string
}

func readModule(path string) (loadable, error) {
	data, err := readCompressed(path)
	if err != nil {
		return loadable{}, err
	}
	e, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return loadable{}, err
	}
	section := e.Section(".modinfo")
	if section == nil {
		return loadable{}, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return loadable{}, err
	}
	m := loadable{data: data}
	for field := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); key {
		case "depends":
			m.depends = strings.FieldsFunc(value, func(r rune) bool { return r == ',' })
		case "softdep":
			m.softDepends = append(m.softDepends, loadedBefore(value)...)
		case "alias":
			m.aliases = append(m.aliases, value)
		}
	}
	return m, nil
}

// loadedBefore returns a and b from a soft dependency of the form "pre: a b post: c".
func loadedBefore(softdep string) []string {
	_, pre, _ := strings.Cut(softdep, "pre:")
	pre, _, _ = strings.Cut(pre, "post:")
	return strings.Fields(pre)
}

func readCompressed(path string) ([]byte, error) {
	packed, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r, err := decompressor(packed)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, maxUnpacked+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxUnpacked {
		return nil, fmt.Errorf("it unpacks to more than %d MiB", maxUnpacked>>20)
	}
	return data, nil
}
