package testbed

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// A plant leaves one kind of trace for the length of a test, and returns the
// words that should report it.
type plant func(t *testing.T, stateDir, id string) string

func TestWatchFindsPlantedLeaks(t *testing.T) {
	testenv.NeedRoot(t)
	for name, plant := range map[string]plant{
		"directory": plantDirectory, "spare with no keeper": plantSpare, "supervisor": plantSupervisor, "cgroup": plantCgroup, "workload": plantWorkload,
		"mount": plantMount, "loop device": plantLoop, "network device": plantDevice,
		"eBPF program": plantProgram, "eBPF map": plantMap,
	} {
		t.Run(name, func(t *testing.T) {
			w, id := watchOneSandbox(t)
			t.Run("planted", func(t *testing.T) {
				want := plant(t, w.stateDir, id)
				if leaks := mentions(t, w, want); len(leaks) == 0 {
					t.Errorf("no leak mentions %q", want)
				}
			})
			must(t, w.Check(t.Context()))
		})
	}
}

func TestWatchIgnoresOtherSandboxes(t *testing.T) {
	testenv.NeedRoot(t)
	w, _ := watchOneSandbox(t)
	for _, plant := range []plant{plantDirectory, plantSupervisor, plantWorkload, plantMount, plantLoop} {
		plant(t, t.TempDir(), rand.Text())
	}
	held := newProgram(t)
	defer held.Close()
	must(t, w.Check(t.Context()))
}

// watchOneSandbox returns a watch that has seen a sandbox come and go.
func watchOneSandbox(t *testing.T) (w *Watch, id string) {
	w, err := NewWatch(t.TempDir())
	must(t, err)
	t.Cleanup(func() { w.Close() })
	id = rand.Text()
	plantDirectory(t, w.stateDir, id)
	must(t, os.Remove(filepath.Join(w.stateDir, "sandboxes", id)))
	return w, id
}

func mentions(t *testing.T, w *Watch, words string) []string {
	leaks, err := w.Leaks()
	must(t, err)
	return slices.DeleteFunc(leaks, func(leak string) bool { return !strings.Contains(leak, words) })
}

func plantDirectory(t *testing.T, stateDir, id string) string {
	dir := filepath.Join(stateDir, "sandboxes", id)
	must(t, os.MkdirAll(dir, 0o700))
	t.Cleanup(func() { os.Remove(dir) })
	return "sandbox directory " + id
}

func plantSpare(t *testing.T, stateDir, id string) string {
	dir := filepath.Join(stateDir, "spares", id)
	must(t, os.Mkdir(dir, 0o700))
	t.Cleanup(func() { os.Remove(dir) })
	return "process " + idle(t, dir)
}

// idle starts a process under a name, and returns its ID once it runs.
func idle(t *testing.T, name string) string {
	cmd := exec.Command("sh", "-c", "echo; read line", name)
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { stdin.Close(); _ = cmd.Wait() })
	_, err = stdout.Read(make([]byte, 1))
	must(t, err)
	return strconv.Itoa(cmd.Process.Pid)
}

func plantSupervisor(t *testing.T, stateDir, id string) string {
	return "process " + idle(t, filepath.Join(stateDir, "sandboxes", id))
}

func plantCgroup(t *testing.T, _, id string) string {
	root := "/sys/fs/cgroup"
	if _, err := os.Stat(root + "/pids/tasks"); err == nil {
		root += "/pids"
	}
	dir := filepath.Join(root, "paddock", id)
	must(t, os.MkdirAll(dir, 0o755))
	t.Cleanup(func() { must(t, os.Remove(dir)) })
	return dir
}

func plantWorkload(t *testing.T, stateDir, id string) string {
	cgroup := plantCgroup(t, stateDir, id)
	pid := idle(t, "workload")
	must(t, os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(pid), 0))
	return "process " + pid
}

func mount(t *testing.T, dir, fstype string) {
	must(t, os.MkdirAll(dir, 0o700))
	must(t, unix.Mount("planted", dir, fstype, 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(dir, 0)) })
}

func plantMount(t *testing.T, stateDir, _ string) string {
	mount(t, stateDir+"/root", "tmpfs")
	return "mount " + stateDir + "/root"
}

func plantLoop(t *testing.T, stateDir, _ string) string {
	losetup := testenv.NeedProgram(t, "losetup")
	disk := filepath.Join(stateDir, "disk")
	must(t, os.WriteFile(disk, make([]byte, 4096), 0o600))
	out, err := exec.Command(losetup, "--find", "--show", disk).Output()
	must(t, err)
	device := strings.TrimSpace(string(out))
	t.Cleanup(func() { must(t, exec.Command(losetup, "--detach", device).Run()) })
	return "loop device " + filepath.Base(device)
}

func plantDevice(t *testing.T, _, _ string) string {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName = "planted0", "planted1"
	must(t, netlink.LinkAdd(veth))
	t.Cleanup(func() { must(t, netlink.LinkDel(veth)) })
	return "network device planted0"
}

func newProgram(t *testing.T) *ebpf.Program {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "paddock_plant", Type: ebpf.SocketFilter, License: "MIT",
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()},
	})
	must(t, err)
	return program
}

// abandon leaves an eBPF object alive with no process holding it.
func abandon(t *testing.T, object interface {
	Pin(string) error
	Close() error
}) {
	dir := t.TempDir()
	mount(t, dir, "bpf")
	must(t, object.Pin(dir+"/planted"))
	must(t, object.Close())
}

func plantProgram(t *testing.T, _, _ string) string {
	abandon(t, newProgram(t))
	return "eBPF program paddock_plant"
}

func plantMap(t *testing.T, _, _ string) string {
	m, err := ebpf.NewMap(&ebpf.MapSpec{Name: "paddock_plant", Type: ebpf.Array, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	must(t, err)
	abandon(t, m)
	return "eBPF map paddock_plant"
}
