package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/link"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (b *bench) cached(ctx context.Context) error {
	return b.eachVMM(func(v vmm) error {
		guest, err := b.cachedGuest(ctx, v)
		if err != nil {
			return err
		}
		return b.run(ctx, race{"VM from the boot cache to the first output: " + v.title, "ms", 9, target{most: 1.5}},
			toReady("paddock run", false, b.sandboxed(v.isolation, vmFlags("--", "echo", "ready")...)...),
			guest.restored("bare, to the agent's first answer", sayHello),
			guest.restored("bare, to the command's output", runEcho))
	})
}

// A cachedGuest is the node's saved guest, with all that a bare VMM needs to restore it.
type cachedGuest struct {
	isolation plan.Isolation
	saved     string // its directory in the boot cache
	dir       string // stands for /vm in a VMM's jail
	argv      []string
	network   *network.Network
}

// cachedGuest fills the boot cache, and takes the arguments and files of a VMM that restored from it.
func (b *bench) cachedGuest(ctx context.Context, v vmm) (_ *cachedGuest, err error) {
	if _, err := output(ctx, b.sandboxed(v.isolation, vmFlags("--", "true")...)...); err != nil {
		return nil, err
	}
	g := &cachedGuest{isolation: v.isolation, dir: b.path(string(v.isolation))}
	dirs, _ := filepath.Glob(filepath.Join(b.host.StateDir, "snapshots/data/*/machine")) // the pattern is sound
	for _, dir := range dirs {
		shape, err := machine.ReadShape(dir)
		if err != nil {
			return nil, err
		}
		if strings.HasPrefix(shape["VMM"], "QEMU") == (v.isolation == plan.QEMU) {
			g.saved = dir
		}
	}
	if g.saved == "" {
		return nil, errors.New("the node saved no guest")
	}
	if err := b.withVM(ctx, v, vmFlags(), "echo ready; cat", func(vm runningVM) error { return g.copyFrom(ctx, vm.pid) }); err != nil {
		return nil, err
	}
	g.network, err = network.New()
	if err != nil {
		return nil, err
	}
	b.later(g.network.Close)
	return g, nil
}

func (g *cachedGuest) copyFrom(ctx context.Context, pid int) error {
	proc, memory := fmt.Sprintf("/proc/%d/", pid), filepath.Join(g.dir, "memory")
	if _, err := output(ctx, "cp", "-r", "--sparse=always", proc+"root/vm", g.dir); err != nil {
		return err
	}
	// Both sides map one file, and so find the same pages in the host's cache.
	if err := errors.Join(os.RemoveAll(memory), os.Symlink(filepath.Join(g.saved, "memory"), memory)); err != nil {
		return err
	}
	paths := strings.NewReplacer("/vm/", g.dir+"/", "/run/", g.dir+"/")
	if g.isolation == plan.QEMU {
		args, err := os.ReadFile(proc + "cmdline")
		g.argv = strings.Split(paths.Replace(strings.TrimSuffix(string(args), "\x00")), "\x00")
		if at := slices.Index(g.argv, "-incoming"); at >= 0 {
			g.argv[at+1] = "fd:7"
		}
		return err
	}
	source := filepath.Join(g.dir, "exchange/in")
	g.argv = []string{cloudHypervisor(), "--restore", "source_url=file://" + source + ",net_fds=[net@[3]],resume=true"}
	config, err := os.ReadFile(source + "/config.json")
	if err != nil {
		return err
	}
	return os.WriteFile(source+"/config.json", []byte(paths.Replace(string(config))), 0o600)
}

// restored is the bare VMM, from its start until use has returned. Its disk and its tap are made beforehand.
func (g *cachedGuest) restored(name string, use func(context.Context, *wire.Client) error) contender {
	return contender{name, func(ctx context.Context) (float64, error) {
		ctx, cancel := context.WithTimeout(ctx, testbed.Scale(patience))
		defer cancel()
		if _, err := output(ctx, "cp", "--sparse=always", filepath.Join(g.saved, sandbox.DiskFile), filepath.Join(g.dir, agent.ScratchDisk)); err != nil {
			return 0, err
		}
		tap, err := g.network.Tap()
		if err != nil {
			return 0, err
		}
		defer tap.Close()
		var stderr bytes.Buffer
		cmd := exec.CommandContext(ctx, g.argv[0], g.argv[1:]...)
		cmd.Stderr, cmd.ExtraFiles = &stderr, []*os.File{tap}
		launch := g.launchCloudHypervisor
		if g.isolation == plan.QEMU {
			launch = g.launchQEMU
		}

		start := time.Now()
		conn, err := launch(ctx, cmd)
		if err == nil {
			err = withAgent(ctx, conn, use)
		}
		took := millisecondsSince(start)
		cancel()
		_ = cmd.Wait() // it has been killed
		if err != nil {
			return 0, fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
		}
		return took, nil
	}}
}

// launchQEMU gives QEMU the descriptors that its arguments name, and returns the connection to the agent.
func (g *cachedGuest) launchQEMU(_ context.Context, cmd *exec.Cmd) (io.ReadWriteCloser, error) {
	conn, port, portErr := unixsock.Pair()
	monitor, theirs, monitorErr := unixsock.Pair()
	console, consoleErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	state, stateErr := os.Open(filepath.Join(g.saved, "machine"))
	memory, memoryErr := os.Open(filepath.Join(g.saved, "memory"))
	for _, f := range []*os.File{port, theirs, console, state, memory} {
		defer f.Close()
	}
	if err := errors.Join(portErr, monitorErr, consoleErr, stateErr, memoryErr); err != nil {
		return nil, err
	}
	cmd.Stdin, cmd.ExtraFiles = memory, append(cmd.ExtraFiles, port, theirs, console, state)
	err := thread.Do(func() error {
		// Without this, its balloon would punch holes in the node's saved memory.
		if err := seccomp.StdinForWritableOpens().InstallOnThread(); err != nil {
			return err
		}
		return cmd.Start()
	})
	go resumeQEMU(monitor)
	return conn, err
}

// resumeQEMU lets the guest run as soon as its state has been loaded. A failure shows as the guest's silence.
func resumeQEMU(monitor *os.File) {
	defer monitor.Close()
	_, _ = monitor.WriteString(`{"execute": "qmp_capabilities"}`)
	for replies := bufio.NewScanner(monitor); replies.Scan() && !strings.Contains(replies.Text(), `"RESUME"`); {
		if strings.Contains(replies.Text(), `"return"`) {
			_, _ = monitor.WriteString(`{"execute": "cont"}`)
		}
	}
}

func (g *cachedGuest) launchCloudHypervisor(ctx context.Context, cmd *exec.Cmd) (io.ReadWriteCloser, error) {
	socket := filepath.Join(g.dir, "vsock")
	port := fmt.Sprintf("%s_%d", socket, agent.VsockPort)
	if err := errors.Join(os.RemoveAll(socket), os.RemoveAll(port)); err != nil {
		return nil, err
	}
	guests, err := unixsock.Listen(port)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = guests.Close() })
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return guests.Accept()
}

func withAgent(ctx context.Context, conn io.ReadWriteCloser, use func(context.Context, *wire.Client) error) error {
	channel, err := link.Adopt(conn)
	if err != nil {
		return err
	}
	guest := wire.NewClient(channel)
	context.AfterFunc(ctx, func() { _ = guest.Close() })
	return use(ctx, guest)
}

func sayHello(ctx context.Context, guest *wire.Client) error {
	_, err := agent.Hello.Call(ctx, guest, wire.None{})
	return err
}

// runEcho asks the least of the agent that has it run a command.
func runEcho(ctx context.Context, guest *wire.Client) error {
	if _, err := agent.Setup.Call(ctx, guest, agent.SetupRequest{Pids: 100, Seccomp: seccomp.Profile{VM: true}}); err != nil {
		return err
	}
	resp, stream, err := agent.Run.Open(ctx, guest, agent.RunRequest{Argv: []string{"echo", "ready"}, Main: true})
	if err != nil {
		return err
	}
	if resp.Failure != "" {
		return errors.New(resp.Failure)
	}
	output, stdout := io.Pipe()
	defer output.Close()
	go func() {
		_, err := process.Attach(ctx, stream, process.IO{Stdout: stdout, Stderr: io.Discard})
		stdout.CloseWithError(err)
	}()
	_, err = output.Read(make([]byte, 1))
	return err
}
