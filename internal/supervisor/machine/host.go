package machine

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/policy/plan"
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

// OldestKernel is the oldest Linux that Paddock supports, as a host and as a guest.
const OldestKernel = "6.1"

// checkRelease refuses a kernel that is older than OldestKernel.
func checkRelease(what, release, fix string) error {
	parse := func(release string) []int {
		version := make([]int, 2)
		_, _ = fmt.Sscanf(release, "%d.%d", &version[0], &version[1]) // what cannot be read counts as old
		return version
	}
	if slices.Compare(parse(release), parse(OldestKernel)) < 0 {
		return fmt.Errorf("%s is Linux %s, and Paddock needs %s or later; %s", what, release, OldestKernel, fix)
	}
	return nil
}

// HostKernel returns the release of the running kernel, and an error if that is too old.
func HostKernel() (string, error) {
	return kernelRelease(), checkRelease("the host's kernel", kernelRelease(), "install a newer one, and reboot")
}

// GuestKernel returns the kernel that VMs boot, and an error if there is none or it is too old.
func GuestKernel(host sandbox.Host) (kernel.Kernel, error) {
	k, err := kernel.Find(host.Kernel)
	if err != nil {
		return k, err
	}
	return k, checkRelease("the guest kernel "+k.Image, k.Release, "name a newer one, or use the one that comes with Paddock")
}

// Identity returns a text that changes whenever an isolation's VMM or guest kernel does.
func Identity(name plan.Isolation, host sandbox.Host) (string, error) {
	vmm, err := Check(name, host)
	if err != nil || vmm == "" {
		return "", err
	}
	guest, err := kernel.Find(host.Kernel)
	if err != nil {
		return "", err
	}
	var identity strings.Builder
	fmt.Fprintln(&identity, "KVM:", KVM() == nil)
	for _, path := range []string{vmm, guest.Image, guest.Modules} {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a kernel need not have modules
		fmt.Fprintln(&identity, path, stat.Ino, stat.Size, stat.Ctim.Nano())
	}
	return identity.String(), nil
}

func needDevice(path, module string) error {
	if _, err := os.Stat(path); err != nil {
		return fmt.Errorf("%s is missing; load the %s module", path, module)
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
		return "", fmt.Errorf("%s --version: %w; install it again, as a build for this machine", path, err)
	}
	version := versionNumber.Find(output)
	if version == nil {
		return "", fmt.Errorf("%s --version gives no version number; check that it is the right program", path)
	}
	return string(version), nil
}
