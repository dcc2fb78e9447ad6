// Package kernel finds a distribution's x86-64 Linux kernel and prepares what a VMM
// boots: the image, and an initramfs that holds an init and the modules it needs.
// Nothing is compiled.
package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
)

// Kernel is a kernel on disk, installed or merely unpacked.
type Kernel struct {
	Image   string // a vmlinuz (bzImage) file
	Release string // what `uname -r` prints under it
	Modules string // its lib/modules/RELEASE directory; with none, all is taken to be built in
}

// Installed is where Paddock's package puts the guest kernel that it was tested with.
const Installed = "/usr/lib/paddock/kernel"

// Find returns the kernel at path, which is an image or a root directory that holds
// boot/ and (usr/)lib/modules. An empty path means $PADDOCK_KERNEL, else the kernel
// that came with this program, else [Installed].
func Find(path string) (Kernel, error) {
	k, err := at(cmp.Or(path, os.Getenv("PADDOCK_KERNEL"), besideExecutable(), Installed))
	if err != nil {
		return Kernel{}, fmt.Errorf("guest kernel: %w; install Paddock's package or the kernel/ of its archive, "+
			"run `make setup` in a checkout, or name a vmlinuz file or an unpacked kernel package", err)
	}
	return k, nil
}

// besideExecutable returns the kernel of the checkout or the unpacked archive that
// holds Paddock, if there is one.
func besideExecutable() string {
	exe := embedded.Origin() // links, such as one in Nomad's plugin directory, are resolved
	if exe == "" {
		return ""
	}
	for _, relative := range []string{"kernel", "../.tools/kernel"} {
		dir := filepath.Join(filepath.Dir(exe), relative)
		if info, err := os.Stat(dir); err == nil && info.IsDir() {
			return dir
		}
	}
	return ""
}

func at(path string) (Kernel, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return Kernel{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Kernel{}, err
	}
	if info.IsDir() {
		return search(path)
	}
	path, err = filepath.EvalSymlinks(path)
	if err != nil {
		return Kernel{}, err
	}
	return open(path, filepath.Dir(filepath.Dir(path)), "/")
}

// open identifies an image. Its modules are beside it, or in the first root that has them.
func open(image string, roots ...string) (Kernel, error) {
	release, err := readRelease(image)
	if err != nil {
		return Kernel{}, err
	}
	k := Kernel{Image: image, Release: release}
	var dirs []string
	if beside := filepath.Dir(image); filepath.Base(beside) == release {
		dirs = append(dirs, beside)
	}
	for _, root := range roots {
		dirs = append(dirs, filepath.Join(root, "usr/lib/modules", release), filepath.Join(root, "lib/modules", release))
	}
	for _, dir := range dirs {
		if _, err := os.Stat(filepath.Join(dir, builtinList)); err == nil {
			k.Modules = dir
			break
		}
	}
	return k, nil
}

// search returns the best kernel under root that has its modules.
func search(root string) (Kernel, error) {
	var images []string
	// Some packages keep the image with its modules, and leave /boot to their scripts.
	for _, pattern := range []string{"boot/vmlinu*", "usr/lib/modules/*/vmlinuz", "lib/modules/*/vmlinuz"} {
		matches, _ := fs.Glob(os.DirFS(root), pattern) // fails only for a malformed pattern
		images = append(images, matches...)
	}
	var found []Kernel
	unsuitable := errors.New(root + " holds no vmlinuz, in boot/ or beside a kernel's modules")
	for _, image := range images {
		switch k, err := open(filepath.Join(root, image), root); {
		case err != nil:
			unsuitable = err
		case k.Modules == "":
			unsuitable = fmt.Errorf("%s has no modules in %s", k.Image, filepath.Join(root, "lib/modules", k.Release))
		default:
			found = append(found, k)
		}
	}
	if len(found) == 0 {
		return Kernel{}, unsuitable
	}
	return slices.MaxFunc(found, func(a, b Kernel) int { return slices.Compare(a.rank(), b.rank()) }), nil
}

var number = regexp.MustCompile(`\d+`)

// rank orders kernels: flavours made for guests, which boot faster, and then versions.
func (k Kernel) rank() []int {
	rank := []int{0}
	if strings.Contains(k.Release, "-cloud") || strings.Contains(k.Release, "-kvm") {
		rank[0] = 1
	}
	for _, digits := range number.FindAllString(k.Release, -1) {
		n, _ := strconv.Atoi(digits) // saturates
		rank = append(rank, n)
	}
	return rank
}
