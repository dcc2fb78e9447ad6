package isolation

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/guestbin"
	"github.com/paddock-sandbox/paddock/internal/jail"
	"github.com/paddock-sandbox/paddock/internal/kernel"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// Paths in a VMM's jail.
	kernelPath    = "/vm/kernel"
	initramfsPath = "/vm/initramfs"

	guestMAC = "02:00:00:00:00:02"
)

// A vm is what the two VMMs have in common: a guest, and a jail that holds its files.
type vm struct {
	cpus   int
	memory policy.Size
	disks  []disk
	tap    *os.File
	jail   jail.Jail
	kernel kernel.Kernel
}

type disk struct {
	serial           string
	hostPath         string
	writable, direct bool
}

func (d disk) path() string { return "/vm/" + d.serial }

func checkVM(tools Tools) error {
	if runtime.GOARCH != "amd64" {
		return errors.New("VMs are supported on x86-64 only")
	}
	_, err := kernel.Find(tools.Kernel)
	return errors.Join(err, needDevice("/dev/net/tun", "tun"))
}

// newVM prepares a guest that has the given modules besides the usual ones. The
// caller closes its tap once the VMM has that.
func newVM(ctx context.Context, c Config, name policy.Isolation, modules ...string) (v *vm, err error) {
	v = &vm{
		cpus:   min(int(math.Ceil(c.Limits.CPUs)), runtime.NumCPU()),
		memory: (c.Limits.Memory - name.MemoryOverhead(c.Limits.Memory)) &^ (2*policy.MiB - 1),
	}
	if v.kernel, err = kernel.Find(c.Kernel); err != nil {
		return nil, err
	}
	agent, err := guestbin.Bytes()
	if err != nil {
		return nil, err
	}
	if c.Privileged {
		modules = append(modules, "bridge", "br_netfilter", "veth", "tun", "nft_compat", "nft_chain_nat", "nf_conntrack_netlink",
			"iptable_filter?", "iptable_nat?", "xt_addrtype", "xt_conntrack", "xt_MASQUERADE", "xt_nat", "xt_tcpudp")
	}
	boot, err := v.kernel.Prepare(c.CacheDir, agent, append(modules, "virtio_blk", "virtio_net", "ext4", "overlay"))
	if err != nil {
		return nil, err
	}

	for i, layer := range c.Layers {
		v.disks = append(v.disks, disk{serial: api.LayerDisk(i), hostPath: layer})
	}
	scratch, err := c.makeDisk(ctx)
	if err != nil {
		return nil, err
	}
	if err := os.Chown(scratch, c.ID, c.ID); err != nil {
		return nil, err
	}
	v.disks = append(v.disks, disk{serial: api.ScratchDisk, hostPath: scratch, writable: true, direct: bypassesCache(scratch)})

	v.jail = jail.Jail{
		Dir:     filepath.Join(c.Dir, "vmm"),
		Group:   c.Group,
		ID:      c.ID,
		Devices: []string{"/dev/null", "/dev/urandom"},
		Binds: []jail.Bind{
			{From: boot.Kernel, To: kernelPath},
			{From: boot.Initramfs, To: initramfsPath},
		},
	}
	for _, d := range v.disks {
		v.jail.Binds = append(v.jail.Binds, jail.Bind{From: d.hostPath, To: d.path(), Writable: d.writable})
	}
	v.tap, err = c.Network.Tap()
	return v, err
}

// commandLine returns the guest kernel's, for an agent that uses the given transport.
func commandLine(transport string, extra ...string) string {
	return strings.Join(append(extra,
		"console=ttyS0", "8250.nr_uarts=1", "quiet", "loglevel=2",
		// Any of these ends the VM, and so the task.
		"panic=-1", "oops=panic", "reboot=t",
		// As on a large host, memory may be asked for freely and runs out when used.
		"sysctl.vm.overcommit_memory=1",
		// These only save time.
		"cryptomgr.notests", "no_timer_check", "noreplace-smp", "rcupdate.rcu_expedited=1",
		"i8042.noaux", "i8042.nokbd", "swiotlb=noforce",
		"--", transport), " ")
}

func (v *vm) describe(vmm string) string {
	return fmt.Sprintf("%s, guest Linux %s", vmm, v.kernel.Release)
}
