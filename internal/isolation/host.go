package isolation

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// KVM says why this host cannot run hardware-assisted VMs, or returns nil.
func KVM() error {
	// Some clouds offer a /dev/kvm that needs a specially patched guest. An ordinary
	// kernel hangs on it without an error, so the processor has to be asked first.
	if runtime.GOARCH == "amd64" && !slices.ContainsFunc(strings.Fields(cpuInfo("flags")), func(f string) bool { return f == "vmx" || f == "svm" }) {
		return errors.New("this processor offers no hardware virtualisation (no vmx or svm flag); " +
			"turn it on in the firmware, or use a metal instance or one with nested virtualisation")
	}
	kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("%w; load the kvm_intel or kvm_amd module", err)
	}
	return kvm.Close()
}

// cpuInfo returns a field of the first processor in /proc/cpuinfo.
func cpuInfo(field string) string {
	info, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return ""
	}
	defer info.Close()
	for lines := bufio.NewScanner(info); lines.Scan(); {
		if name, value, _ := strings.Cut(lines.Text(), ":"); strings.TrimSpace(name) == field {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// processor describes what a guest may have come to rely on in the host's processor.
func processor() string {
	return fmt.Sprintf("%s (microcode %s, features %016x)", cpuInfo("model name"), cpuInfo("microcode"), xxhash.Sum64String(cpuInfo("flags")))
}

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // cannot fail
	return unix.ByteSliceToString(name.Release[:])
}

func needKernel(major, minor int) error {
	have := make([]int, 2)
	_, _ = fmt.Sscanf(kernelRelease(), "%d.%d", &have[0], &have[1])
	if slices.Compare(have, []int{major, minor}) < 0 {
		return fmt.Errorf("the host runs Linux %s; upgrade to %d.%d or later", kernelRelease(), major, minor)
	}
	return nil
}

func needDevice(path, module string) error {
	if _, err := os.Stat(path); err != nil {
		return fmt.Errorf("%s is missing; load the %s module", path, module)
	}
	return nil
}

// needExec checks that programs can be run from a directory, which need not exist yet.
func needExec(dir string) error {
	var fs unix.Statfs_t
	for unix.Statfs(dir, &fs) != nil && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	if fs.Flags&unix.ST_NOEXEC != 0 {
		return fmt.Errorf("%s is mounted noexec, and gateways run from the state directory; mount it exec", dir)
	}
	return nil
}

var versionNumber = regexp.MustCompile(`\d+(\.\d+)+`)

// programVersion returns the number that a program gives for --version.
func programVersion(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("%s --version: %w", path, err)
	}
	version := versionNumber.Find(output)
	if version == nil {
		return "", fmt.Errorf("%s --version gives no version number", path)
	}
	return string(version), nil
}
