package isolation

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/unixsock"
	"github.com/paddock-sandbox/paddock/policy"
)

// qemu runs the guest on QEMU's microvm machine, with KVM or emulated.
type qemu struct{}

func (qemu) check(tools Tools) (string, error) {
	program, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		err = errors.New("qemu-system-x86_64 is not on PATH; install qemu-system-x86")
	}
	return program, errors.Join(err, checkVM(tools))
}

func (q qemu) start(ctx context.Context, c Config, program string) (*Machine, error) {
	v, err := newVM(ctx, c, policy.QEMU, "virtio_mmio", "virtio_console")
	if err != nil {
		return nil, err
	}
	defer v.tap.Close()
	agent, port, err := unixsock.Pair()
	if err != nil {
		return nil, err
	}
	defer port.Close()

	kvm, description := KVM() == nil, "QEMU, emulated"
	if kvm {
		v.jail.Devices, description = append(v.jail.Devices, "/dev/kvm"), "QEMU with KVM"
	}
	v.jail.Program, v.jail.Args, v.jail.Files = program, q.arguments(v, kvm), []*os.File{v.tap, port}
	process, err := v.jail.Start()
	if err != nil {
		_ = agent.Close()
		return nil, err
	}
	return &Machine{Process: process, Agent: agent, Description: v.describe(description)}, nil
}

// arguments expects the tap as descriptor 3 and the agent's socket as 4.
func (qemu) arguments(v *vm, kvm bool) []string {
	accelerator, cpu := "kvm", "host,-vmx,-svm"
	var clock []string
	if !kvm {
		// Threaded emulation can crash a guest that patches its own code, as eBPF
		// makes it do. The default cache of translations would take a gigabyte.
		accelerator, cpu = "tcg,thread=single,tb-size=32", "max,-svm,-la57"
		// The guest reads our time-stamp counter, and hangs trying to calibrate it.
		clock = []string{fmt.Sprintf("tsc_early_khz=%d", tscKHz()), "tsc=reliable"}
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,rtc=on,mem-merge=off,dump-guest-core=off",
		"-accel", accelerator, "-cpu", cpu,
		"-smp", strconv.Itoa(v.cpus), "-m", fmt.Sprintf("%dM", v.memory/policy.MiB),
		"-kernel", kernelPath, "-initrd", initramfsPath, "-append", commandLine(api.OverSerial, clock...),
		"-serial", "stdio",
		"-global", "virtio-mmio.force-legacy=false",
		"-netdev", "tap,id=net,fd=3",
		"-device", "virtio-net-device,netdev=net,mac=" + guestMAC,
		"-chardev", "socket,id=agent,fd=4",
		"-device", "virtio-serial-device,max_ports=2",
		"-device", "virtserialport,chardev=agent,name=" + api.SerialPort,
	}
	for _, d := range v.disks {
		drive := fmt.Sprintf("if=none,id=%s,file=%s,format=raw,werror=report,rerror=report,file.locking=off,cache.no-flush=on", d.serial, d.path())
		if !d.writable {
			drive += ",readonly=on"
		}
		if d.direct {
			drive += ",cache.direct=on"
		}
		args = append(args, "-drive", drive, "-device", fmt.Sprintf("virtio-blk-device,drive=%s,serial=%[1]s", d.serial))
	}
	return args
}
