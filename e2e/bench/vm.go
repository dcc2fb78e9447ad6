package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// vmMemory is the memory limit of each VM.
const vmMemory = 512 * plan.MiB

// A vmm is an isolation that can boot here.
type vmm struct {
	isolation plan.Isolation
	title     string
	emulated  bool
}

// eachVMM measures each VMM that can run, or those in PADDOCK_TEST_ISOLATIONS, and says
// why the others cannot.
func (b *bench) eachVMM(measure func(vmm) error) error {
	wanted := os.Getenv("PADDOCK_TEST_ISOLATIONS")
	for _, name := range []plan.Isolation{plan.CloudHypervisor, plan.QEMU} {
		if wanted != "" && !slices.Contains(strings.Split(wanted, ","), string(name)) {
			continue
		}
		version, err := node.IsolationVersion(b.host, name)
		if err != nil {
			fmt.Printf("Not %s: %v\n", name, err)
			continue
		}
		// The lab has KVM, on an emulated processor.
		v := vmm{name, fmt.Sprintf("%s %s on KVM", name, version), machine.KVM() != nil || strings.Contains(processor(), "QEMU TCG")}
		if v.emulated {
			v.title = fmt.Sprintf("%s %s, EMULATED", name, version)
		}
		if err := measure(v); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func cloudHypervisor() string {
	return cmp.Or(os.Getenv("PADDOCK_CLOUD_HYPERVISOR"), "cloud-hypervisor")
}

func vmFlags(more ...string) []string {
	return append([]string{"--cpus", "1", "--memory", vmMemory.String()}, more...)
}

func (b *bench) boot(ctx context.Context) error {
	return b.eachVMM(func(v vmm) error {
		bare, err := b.bare(ctx, v)
		if err != nil {
			return err
		}
		cold := toReady("paddock run --always-boot", false, b.sandboxed(v.isolation, vmFlags("--always-boot", "--", "echo", "ready")...)...)
		return b.run(ctx, race{"Cold VM to the first command's output: " + v.title, "ms", 5, target{}}, cold, bare)
	})
}

func (b *bench) restore(ctx context.Context) error {
	return b.eachVMM(func(v vmm) error {
		bare, err := b.bare(ctx, v)
		if err != nil {
			return err
		}
		name := string(v.isolation)
		if _, err := output(ctx, slices.Concat([]string{b.paddock, "snapshot", "create", name}, b.flags(v.isolation), vmFlags("--", "true"))...); err != nil {
			return err
		}
		ours := toReady("paddock run --snapshot", false, b.paddock, "run", "--state-dir", b.host.StateDir,
			"--isolation", name, "--allow", originName, "--snapshot", name, "--", "echo", "ready")
		return b.run(ctx, race{"VM from a snapshot to the first command's output: " + v.title, "ms", 5, target{}}, bare, ours)
	})
}

// bare is the VMM with the kernel, command line, modules and memory of a sandbox's, but
// with no jail, no device but a console, and an init that only loads the modules.
func (b *bench) bare(ctx context.Context, v vmm) (contender, error) {
	commandLine, err := output(ctx, b.sandboxed(v.isolation, vmFlags("--always-boot", "--", "cat", "/proc/cmdline")...)...)
	if err != nil {
		return contender{}, err
	}
	commandLine = strings.TrimSpace(commandLine)
	program, err := os.ReadFile(filepath.Join(filepath.Dir(b.paddock), "bench-idle"))
	if err != nil {
		return contender{}, err
	}
	k, err := kernel.Find("")
	if err != nil {
		return contender{}, err
	}
	modules := []string{"virtio_mmio", "virtio_console"}
	if v.isolation == plan.CloudHypervisor {
		modules = []string{"virtio_pci", "vmw_vsock_virtio_transport"}
	}
	boot, err := k.Prepare(b.path("boot"), program, append(modules, "virtio_blk", "virtio_net", "virtio_balloon?", "ext4", "overlay"))
	if err != nil {
		return contender{}, err
	}

	name := "bare, Linux " + k.Release
	memory := fmt.Sprintf("%dM", (vmMemory-v.isolation.MemoryOverhead(vmMemory))/plan.MiB&^1)
	if v.isolation == plan.CloudHypervisor {
		return toReady(name, true, cloudHypervisor(),
			"--cpus", "boot=1", "--memory", "size="+memory, "--serial", "tty", "--console", "off",
			"--kernel", boot.Kernel, "--initramfs", boot.Initramfs, "--cmdline", commandLine), nil
	}
	accelerator, cpu := "kvm", "host,-vmx,-svm"
	if machine.KVM() != nil {
		accelerator, cpu = "tcg,thread=single,tb-size=32", "max,-svm,-la57,-erms,-fsrm"
	}
	return toReady(name, true, "qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-machine", "microvm,rtc=on", "-accel", accelerator, "-cpu", cpu, "-m", memory, "-serial", "stdio",
		"-kernel", boot.Kernel, "-initrd", boot.Initramfs, "-append", commandLine), nil
}
