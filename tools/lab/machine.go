package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
)

const (
	memory      = "5G"
	bootTimeout = 5 * time.Minute
	shareTag    = "host"
)

// modules returns what init loads. An installed system loads the rest for itself, but an
// unpacked kernel gives modprobe nothing to go on.
func modules(j job) []string {
	forRoot := []string{"virtio_pci", "virtio_blk", "virtio_console", "virtiofs", j.Filesystem}
	if j.Systemd {
		return forRoot
	}
	forPaddock := []string{"ext4", "overlay", "kvm-amd", "loop", "tun", "veth", "dummy?"}
	forNomadsBridge := []string{
		"bridge?", "nft_compat?", "nft_chain_nat?", "xt_addrtype?", "xt_comment?", "xt_conntrack?",
		"xt_mark?", "xt_MASQUERADE?", "xt_multiport?", "xt_nat?", "xt_tcpudp?",
	}
	return slices.Concat(forRoot, forPaddock, forNomadsBridge)
}

// qemuArgs describes the machine. Its descriptors are those of parts, in order, from 3.
var qemuArgs = []string{
	"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
	"-machine", "q35,accel=tcg,memory-backend=ram,sata=off,smbus=off",
	// This emulates AMD's virtualisation on any host. Under QEMU 7.2 a nested guest sees
	// inconsistent XSAVE sizes, at which Linux 6.12 turns XSAVE off and Linux 7.3 panics.
	// What needs XSAVE goes with it, or btrfs's RAID module would use AVX and crash.
	"-cpu", "max,-erms,-fsrm,-xsave,-avx,-avx2,-fma,-f16c,-vaes",
	// With two processors, QEMU 7.2 now and then crashes a kernel that runs KVM.
	"-smp", cmp.Or(os.Getenv("PADDOCK_LAB_CPUS"), "1"),
	"-m", memory, "-object", "memory-backend-memfd,id=ram,share=on,size=" + memory,
	"-kernel", "/dev/fd/3", "-initrd", "/dev/fd/4",
	// QEMU 7.2 gets the flags of cmpxchg16b wrong, so the kernel does without.
	"-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 clearcpuid=cx16",
	"-drive", "file=/dev/fd/5,format=raw,if=virtio,cache=unsafe,discard=unmap",
	"-chardev", "socket,id=share,fd=6", "-device", "vhost-user-fs-pci,chardev=share,queue-size=1024,tag=" + shareTag,
	"-chardev", "socket,id=port,fd=7", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port",
}

// parts are what the machine is made of. They are open files with no names, so that
// nothing is left however lab ends.
type parts struct {
	kernel, initramfs, disk *os.File
	share, shareListener    *os.File // QEMU's end of the vhost-user socket, and virtiofsd's
	port, hostPort          *os.File // QEMU's end of the serial port, and ours
}

// emulate boots a machine, runs j on it and returns j's status.
// It needs a thread of its own: a child's Pdeathsig follows the thread that started it,
// and startVirtiofsd changes that thread's mounts.
func emulate(ctx context.Context, k kernel.Kernel, root string, j job) (int, error) {
	p, err := makeParts(k, root, j)
	if err != nil {
		return 0, err
	}
	var log bytes.Buffer
	qemu := child(ctx, &log, "qemu-system-x86_64", qemuArgs...)
	qemu.ExtraFiles = []*os.File{p.kernel, p.initramfs, p.disk, p.share, p.port}
	if err := start(qemu); err != nil {
		return 0, err
	}
	var shareLog bytes.Buffer
	virtiofsd, err := startVirtiofsd(ctx, p.shareListener, &shareLog)
	if err != nil {
		kill(qemu)
		return 0, err
	}
	status, err := converse(p.hostPort, j)
	kill(qemu)
	kill(virtiofsd)
	if err != nil {
		return 0, fmt.Errorf("%w\n\nQEMU and its console:\n%s\n\nvirtiofsd:\n%s", err, lastLines(&log), lastLines(&shareLog))
	}
	return status, nil
}

// makeParts leaves what it opened to the end of the process if it fails.
func makeParts(k kernel.Kernel, root string, j job) (p parts, err error) {
	dir, err := os.MkdirTemp("", "paddock-lab-")
	if err != nil {
		return p, err
	}
	defer os.RemoveAll(dir)

	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return p, err
	}
	boot, err := k.Prepare(dir, self, modules(j))
	if err != nil {
		return p, err
	}
	disk := filepath.Join(dir, "disk")
	if err := makeDisk(disk, j.Filesystem, root); err != nil {
		return p, fmt.Errorf("make the lab's disk: %w", err)
	}
	var errs [5]error
	p.kernel, errs[0] = os.Open(boot.Kernel)
	p.initramfs, errs[1] = os.Open(boot.Initramfs)
	p.disk, errs[2] = os.Open(disk)
	p.share, p.shareListener, errs[3] = dialledListener(filepath.Join(dir, "share"))
	p.port, p.hostPort, errs[4] = socketPair()
	return p, errors.Join(errs[:]...)
}

// dialledListener returns a connection and the listener that has yet to accept it.
func dialledListener(path string) (conn, listener *os.File, err error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	c, err := net.DialUnix("unix", nil, l.Addr().(*net.UnixAddr))
	if err != nil {
		return nil, nil, err
	}
	defer c.Close()
	conn, err = c.File()
	if err != nil {
		return nil, nil, err
	}
	listener, err = l.File()
	return conn, listener, err
}

func socketPair() (a, b *os.File, err error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC|syscall.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "port"), os.NewFile(uintptr(fds[1]), "port"), nil
}

// converse sends j to init and relays its output until it ends.
func converse(port *os.File, j job) (int, error) {
	if err := port.SetDeadline(time.Now().Add(bootTimeout)); err != nil {
		return 0, err
	}
	reports := gob.NewDecoder(port)
	err := gob.NewEncoder(port).Encode(j)
	if err == nil {
		err = reports.Decode(&report{})
	}
	if err != nil {
		return 0, fmt.Errorf("the machine did not boot: %w", err)
	}
	if err := port.SetDeadline(time.Time{}); err != nil {
		return 0, err
	}
	for {
		var r report
		if err := reports.Decode(&r); err != nil {
			return 0, fmt.Errorf("the machine stopped before the command ended: %w", err)
		}
		_, _ = os.Stdout.Write(r.Stdout)
		_, _ = os.Stderr.Write(r.Stderr)
		if r.Done {
			return r.Status, nil
		}
	}
}

// child returns a command that dies with ctx or with us, and does not hear the terminal.
func child(ctx context.Context, log *bytes.Buffer, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return cmd
}

// start starts cmd and gives up our copies of its files, so that its peers notice its end.
func start(cmd *exec.Cmd) error {
	err := cmd.Start()
	for _, f := range cmd.ExtraFiles {
		f.Close()
	}
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("%w; `make setup` installs it", err)
	}
	return err
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait() // which can only report the kill, or a failure that the log explains
}

func lastLines(log *bytes.Buffer) string {
	lines := strings.Split(strings.TrimSpace(log.String()), "\n")
	return strings.Join(lines[max(0, len(lines)-60):], "\n")
}
