package machine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/link"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// Paths in a VMM's jail.
	kernelPath    = "/vm/kernel"
	initramfsPath = "/vm/initramfs"
	memoryPath    = "/vm/memory"

	guestMAC = "02:00:00:00:00:02"
)

// A vmFactory starts the VMs of one sandbox, with either VMM. It describes their guest, and
// the jail that holds its files.
type vmFactory struct {
	Config
	launchVMM   launchFunc
	description string
	shape       Shape
	cpus        int
	memory      plan.Size
	disks       []disk
	jail        jail.Jail
	// format is the version in which the current VM is saved. A clone has its original's devices, and so its version.
	format int
	// kernelCacheLocks keep the kernel and the initramfs in their cache, for a reset or a restore.
	kernelCacheLocks []*os.File
	// auditTypes returns what the audit needs to know of the guest's kernel, or nil.
	auditTypes func() []byte
}

// A launchFunc starts a VMM in j, with a guest that boots or, unless saved is empty, goes
// on from that directory. It returns the connection to the agent too.
type launchFunc func(ctx context.Context, v *vmFactory, j jail.Jail, tap *os.File, saved string) (vmm, io.ReadWriteCloser, error)

// A vmm is a hypervisor's process, which its guest may have subverted.
type vmm interface {
	process() *jail.Process
	// stop stops the guest's processors, and finishes its disks' requests.
	stop(context.Context) error
	resume(context.Context) error
	// save writes a stopped guest's memoryFile and machineFile in dir.
	save(ctx context.Context, dir string) error
}

type disk struct {
	serial   string
	hostPath string
	writable bool
}

func (d disk) direct() bool { return d.writable && bypassesCache(d.hostPath) }

func (d disk) path() string { return "/vm/" + d.serial }

func checkVM(host sandbox.Host) error {
	if runtime.GOARCH != "amd64" {
		return errors.New("VMs are supported on x86-64 only")
	}
	_, err := GuestKernel(host)
	return errors.Join(err, needDevice("/dev/net/tun", "tun"))
}

// newVMFactory prepares a guest that has the given modules besides the usual ones.
func newVMFactory(c Config, launch launchFunc, program, title string, modules ...string) (*Factory, error) {
	k, err := kernel.Find(c.Host.Kernel)
	if err != nil {
		return nil, err
	}
	v := &vmFactory{
		Config: c, launchVMM: launch, description: fmt.Sprintf("%s, guest Linux %s", title, k.Release),
		cpus:   min(int(math.Ceil(c.Plan.Limits.MaxCPUs())), runtime.NumCPU()),
		memory: (c.Plan.Limits.Memory - c.Plan.Isolation.MemoryOverhead(c.Plan.Limits.Memory)) &^ (2*plan.MiB - 1),
	}
	build, err := embedded.Install(c.Host.KernelCacheDir()) // a node makes a factory too, to compare shapes
	if err != nil {
		return nil, err
	}
	defer build.Close()
	readAgent := func() ([]byte, error) { return build.Bytes(embedded.Agent) }
	agentDigest, err := remember(c.Host.KernelCacheDir(), "digest", build.Path(embedded.Agent), func() (string, error) {
		program, err := readAgent()
		return kernel.Digest(program), err
	})
	if err != nil {
		return nil, err
	}
	if c.Plan.Privileged { // for a container engine
		modules = append(modules, "bridge", "br_netfilter", "veth", "tun", "nft_compat", "nft_chain_nat", "nf_conntrack_netlink",
			"iptable_filter?", "iptable_nat?", "xt_addrtype", "xt_conntrack", "xt_MASQUERADE", "xt_nat", "xt_tcpudp")
	}
	boot, err := k.PrepareLazily(c.Host.KernelCacheDir(), agentDigest, readAgent, append(modules, "virtio_blk", "virtio_net", "virtio_balloon?", "ext4", "overlay"))
	if err != nil {
		return nil, err
	}
	for _, path := range []string{boot.Kernel, boot.Initramfs, boot.Unpacked} {
		lock, err := flock.TryOpen(path, flock.Shared)
		if err != nil {
			return nil, fmt.Errorf("keep the guest's boot files: %w", err)
		}
		v.kernelCacheLocks = append(v.kernelCacheLocks, lock)
	}

	var layers []string
	for i, layer := range c.Layers {
		v.disks = append(v.disks, disk{serial: agent.LayerDisk(i), hostPath: layer})
		layers = append(layers, filepath.Base(layer))
	}
	v.disks = append(v.disks, disk{serial: agent.ScratchDisk, hostPath: c.diskPath(), writable: true})
	if c.Kept != nil {
		v.disks = append(v.disks, disk{serial: agent.KeptDisk, hostPath: c.keptCopyPath(), writable: true})
	}
	for i, file := range c.Volumes {
		v.disks = append(v.disks, disk{serial: agent.VolumeDisk(i), hostPath: file, writable: true})
	}
	var mounts []string
	for i, m := range c.Mounts {
		v.disks = append(v.disks, disk{serial: agent.VolumeDisk(len(c.Volumes) + i), hostPath: m.File})
		mounts = append(mounts, filepath.Base(m.File))
	}

	v.jail = jail.Jail{
		Dir:     filepath.Join(c.Dir, "vmm"),
		Program: program,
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

	// Tasks share the boot cache, so none must be able to make its image pass for another.
	image := sha256.Sum256([]byte(strings.Join(layers, "/")))
	v.shape = Shape{
		"VMM":             title,
		"processor":       processor(),
		shapeKernel:       k.Release + " (" + filepath.Base(boot.Kernel) + ")",
		shapeAgentBuild:   "build " + agentDigest,
		shapeProtocol:     strconv.Itoa(agent.Version),
		"CPU count":       strconv.Itoa(v.cpus),
		"memory limit":    c.Plan.Limits.Memory.String(),
		"disk limit":      c.Plan.Limits.Disk.String(),
		"image":           fmt.Sprintf("layers %x", image[:16]),
		"volume count":    strconv.Itoa(len(c.Volumes)),
		"privileged flag": strconv.FormatBool(c.Plan.Privileged),

		// These are loaded into the guest's kernel and saved with its memory, so a clone
		// cannot have other values.
		"audit level":                 string(c.Plan.Audit.Level),
		"list of denied system calls": fmt.Sprint(slices.Sorted(slices.Values(c.Plan.DenySyscalls))),
	}
	if mounts != nil { // a shape that was saved before there were any does not name them
		v.shape["list of mounted images"] = fmt.Sprintf("%.16x", sha256.Sum256([]byte(strings.Join(mounts, "/"))))
	}
	v.auditTypes = sync.OnceValue(func() []byte {
		if c.Plan.Audit.Level == plan.AuditOff {
			return nil
		}
		types, _ := ebpf.AuditTypes(boot.Unpacked) // if we could not unpack the kernel, the guest looks for itself
		return types
	})
	return &Factory{Shape: v.shape, start: v.start}, nil
}

func (v *vmFactory) start(ctx context.Context, saved string) (Machine, error) {
	v.format = savedVersion
	if saved == "" {
		go v.auditTypes() // so that they are ready by the time the guest has booted
	} else {
		original, err := readSavedShape(saved)
		if err != nil {
			return nil, err
		}
		v.format = original.Version
	}
	if err := v.makeDisk(ctx, saved); err != nil {
		return nil, err
	}
	running, conn, err := v.launch(ctx, saved)
	if err != nil {
		return nil, err
	}
	var channel *link.Host
	if saved == "" {
		channel = link.NewHost(conn)
	} else {
		channel, err = link.Adopt(conn)
	}
	if err != nil {
		return nil, killFailedVMM(running.process(), err)
	}
	return &vm{base: newBase(running.process(), channel, v.description), factory: v, vmm: running, link: channel}, nil
}

// launch starts a VMM on the disks as they are.
func (v *vmFactory) launch(ctx context.Context, saved string) (vmm, io.ReadWriteCloser, error) {
	for _, d := range v.disks {
		if !d.writable {
			continue
		}
		if err := os.Chown(d.hostPath, v.ID, v.ID); err != nil {
			return nil, nil, err
		}
	}
	tap, err := v.Network.Tap()
	if err != nil {
		return nil, nil, err
	}
	defer tap.Close()
	j := v.jail
	j.Binds, j.Devices = slices.Clone(j.Binds), slices.Clone(j.Devices)
	if saved != "" && v.hasBalloon() {
		if err := allowDiscards(&j, saved); err != nil {
			return nil, nil, err
		}
	}
	if err := v.BeforeVMM(); err != nil {
		return nil, nil, err
	}
	return v.launchVMM(ctx, v, j, tap, saved)
}

// killFailedVMM kills a VMM that failed to start, and adds its exit reason to err.
func killFailedVMM(p *jail.Process, err error) error {
	p.Kill()
	return fmt.Errorf("%w (%s)", err, p.ExitReason())
}

// commandLine returns the guest kernel's, for an agent that uses the given transport.
func commandLine(transport string, extra ...string) string {
	return strings.Join(append(extra,
		"console=ttyS0", "8250.nr_uarts=1", "quiet", "loglevel=2",
		// Any of these ends the VM, and so the task.
		"panic=-1", "oops=panic", "reboot=t",
		// As on a large host, memory may be asked for freely and runs out when used.
		"sysctl.vm.overcommit_memory=1",
		// These only save time. Each has a dot or a value, because a kernel passes a bare
		// word that it does not know to the agent, as an argument.
		"cryptomgr.notests", "no_timer_check=1", "noreplace-smp=1", "rcupdate.rcu_expedited=1",
		"i8042.noaux", "i8042.nokbd", "swiotlb=noforce",
		"--", transport), " ")
}
