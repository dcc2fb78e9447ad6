package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// qemu runs the guest on QEMU's microvm machine, with KVM or emulated.
type qemu struct{ kvm bool }

func findQEMU(host sandbox.Host) (string, error) {
	program, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		err = errors.New("qemu-system-x86_64 is not on PATH; install qemu-system-x86")
	}
	return program, errors.Join(err, checkVM(host))
}

func newQEMUFactory(c Config, program, version string) (*Factory, error) {
	q := qemu{kvm: KVM() == nil}
	title := "QEMU " + version + ", emulated"
	if q.kvm {
		title = "QEMU " + version + " with KVM"
	}
	return newVMFactory(c, q.launch, program, title, "virtio_mmio", "virtio_console")
}

func (q qemu) launch(ctx context.Context, v *vmFactory, j jail.Jail, tap *os.File, saved string) (_ vmm, _ io.ReadWriteCloser, err error) {
	conn, port, err := unixsock.Pair()
	if err != nil {
		return nil, nil, err
	}
	defer port.Close()
	defer closeOnError(conn, &err)
	m, theirs, err := newMonitor(v.memory)
	if err != nil {
		return nil, nil, err
	}
	defer theirs.Close()
	defer closeOnError(m.conn, &err)

	if q.kvm {
		j.Devices = append(j.Devices, "/dev/kvm")
	}
	if saved != "" {
		// QEMU opens a file for writing even to map it privately, and could then change
		// the memory of every clone. It gets a descriptor that can only read instead.
		j.Stdin, err = os.Open(filepath.Join(saved, memoryFile))
		if err != nil {
			return nil, nil, err
		}
		defer j.Stdin.Close()
		j.Filters = append(j.Filters, seccomp.StdinForWritableOpens().InstallOnThread)
	}
	j.Args, j.Files, j.Console = q.arguments(v, saved != ""), []*os.File{tap, port, theirs}, true
	m.qemu, err = j.Start()
	if err != nil {
		return nil, nil, err
	}
	_ = theirs.Close() // so that we hear of its death
	go func() {
		<-m.qemu.Done()
		_ = m.conn.Close()
	}()

	if err := m.startGuest(ctx, v, saved); err != nil {
		return nil, nil, killFailedVMM(m.qemu, err)
	}
	return m, conn, nil
}

// startGuest waits for QEMU to answer, and restores the guest unless it boots by itself.
func (m *monitor) startGuest(ctx context.Context, v *vmFactory, saved string) error {
	if err := m.call(ctx, "qmp_capabilities", nil, nil, nil); err != nil {
		return err
	}
	if err := v.Launched(true); err != nil {
		return err
	}
	if saved == "" {
		return nil
	}
	return m.restore(ctx, saved)
}

func closeOnError(c io.Closer, err *error) {
	if *err != nil {
		_ = c.Close()
	}
}

// arguments expects the tap as descriptor 3, the agent's socket as 4, the monitor's as 5
// and the console as 6.
func (q qemu) arguments(v *vmFactory, restoring bool) []string {
	accelerator, cpu := "kvm", "host,-vmx,-svm"
	var options []string // the guest kernel's
	if !q.kvm {
		// Threaded emulation can crash a guest that patches its own code, as eBPF
		// makes it do. The default cache of translations would take a gigabyte. The
		// last two features would have it copy memory a byte at a time.
		accelerator, cpu = "tcg,thread=single,tb-size=32", "max,-svm,-la57,-erms,-fsrm"
		// Before 8.0, QEMU's cmpxchg16b can leave rubbish in the flags. The kernel's
		// allocator uses it, and panics if an interrupt comes just then.
		options = append(options, "clearcpuid=cx16")
	}
	if !q.kvm && !restoring {
		// The guest reads our time-stamp counter, and hangs trying to calibrate it.
		options = append(options, fmt.Sprintf("tsc_early_khz=%d", tscKHz()), "tsc=reliable")
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,rtc=on,mem-merge=off,dump-guest-core=off,memory-backend=ram",
		"-accel", accelerator, "-cpu", cpu,
		"-smp", strconv.Itoa(v.cpus), "-m", fmt.Sprintf("%dM", v.memory/plan.MiB),
		"-kernel", kernelPath, "-initrd", initramfsPath, "-append", commandLine(agent.OverSerial, options...),
		"-add-fd", "fd=6,set=1", "-chardev", "file,id=console,path=/dev/fdset/1,append=on", "-serial", "chardev:console",
		"-chardev", "socket,id=monitor,fd=5", "-mon", "chardev=monitor,mode=control",
		"-global", "virtio-mmio.force-legacy=false",
		"-netdev", "tap,id=net,fd=3",
		"-device", "virtio-net-device,netdev=net,mac=" + guestMAC,
		"-chardev", "socket,id=agent,fd=4",
		"-device", "virtio-serial-device,max_ports=2",
		"-device", "virtserialport,chardev=agent,name=" + agent.SerialPort,
	}
	if memory := fmt.Sprintf("id=ram,size=%d", int64(v.memory)); restoring {
		args = append(args, "-object", "memory-backend-file,share=off,mem-path="+memoryPath+","+memory, "-S", "-incoming", "defer")
	} else {
		args = append(args, "-object", "memory-backend-ram,"+memory)
	}
	for _, d := range v.disks {
		drive := fmt.Sprintf("if=none,id=%s,file=%s,format=raw,werror=report,rerror=report,file.locking=off", d.serial, d.path())
		if !d.writable {
			drive += ",readonly=on"
		}
		if d.direct() {
			drive += ",cache.direct=on"
		}
		args = append(args, "-drive", drive, "-device", fmt.Sprintf("virtio-blk-device,drive=%s,serial=%[1]s", d.serial))
	}
	if v.hasBalloon() {
		// With page poisoning, a guest could count on the content of the pages that it reports.
		args = append(args, "-device", "virtio-balloon-device,free-page-reporting=on,page-poison=off")
	}
	return args
}
