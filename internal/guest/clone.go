package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/link"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/subnet"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// generation counts the times that this VM has woken as a clone.
var generation atomic.Int64

// lineage returns a function that reports whether the VM has become a clone since.
// The commands of an earlier supervisor then go on in the background.
func (*workload) lineage() (inherited func() bool) {
	born := generation.Load()
	return func() bool { return generation.Load() != born }
}

// outlasting returns stdio with outputs that, once their command is inherited, discard
// what it writes instead of blocking it.
func outlasting(stdio process.IO, inherited func() bool) process.IO {
	stdio.Stdout, stdio.Stderr = outlaster{stdio.Stdout, inherited}, outlaster{stdio.Stderr, inherited}
	return stdio
}

type outlaster struct {
	io.Writer
	inherited func() bool
}

func (o outlaster) Write(p []byte) (int, error) {
	n, err := o.Writer.Write(p)
	if err != nil && o.inherited() {
		return len(p), nil
	}
	return n, err
}

// serveVM boots, and serves one supervisor after another: the VM's first, and that of
// each clone that it finds itself to be.
func serveVM(transport string) error {
	dial, err := boot(transport)
	if err != nil {
		return err
	}
	successor := make(chan *link.Guest, 1)
	channel, err := link.NewGuest(dial, func(next *link.Guest) {
		generation.Add(1)
		successor <- next
	})
	if err != nil {
		return err
	}
	for mux := (&server{vm: new(vm)}).operations(); ; {
		mux.Serve(context.Background(), channel)
		select {
		case channel = <-successor:
		default:
			return errHungUp
		}
	}
}

func (a *server) serveState(mux wire.Mux) {
	agent.MountVolumes.Handle(mux, func(_ context.Context, volumes []agent.Volume) (wire.None, error) {
		return wire.None{}, a.mountVolumes(volumes)
	})
	if a.vm == nil {
		return
	}
	agent.Refresh.Handle(mux, func(_ context.Context, req agent.RefreshRequest) (wire.None, error) {
		return wire.None{}, refresh(req)
	})
	agent.Freeze.Handle(mux, func(ctx context.Context, frozen bool) (wire.None, error) {
		if frozen {
			return wire.None{}, a.vm.group.Freeze(ctx)
		}
		return wire.None{}, a.vm.group.Thaw()
	})
	agent.Rename.Handle(mux, func(_ context.Context, name string) (wire.None, error) {
		return wire.None{}, a.current().rename(name)
	})
}

func refresh(req agent.RefreshRequest) error {
	now := unix.NsecToTimespec(req.Now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	// The first call only stirs the pool. Without the second, the generator would
	// repeat another clone's output for up to a minute.
	entropy := struct {
		bits, size int32
		bytes      [len(req.Entropy)]byte
	}{8 * int32(len(req.Entropy)), int32(len(req.Entropy)), req.Entropy}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&entropy))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	if err := unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed the kernel's random numbers: %w", err)
	}
	return nil
}

// adopt is setup for a clone, whose workload exists and is frozen. What runs in it
// keeps its user and environment; new commands get those of the new task.
func (a *server) adopt(req agent.SetupRequest) (resp agent.SetupResponse, err error) {
	if a.vm.audit != nil {
		if a.vm.audit, err = a.vm.audit.Renew(); err != nil {
			return resp, err
		}
	}
	if a.vm.inherited, err = a.vm.group.Hits(); err != nil {
		return resp, err
	}
	w := a.workload
	w.mu.Lock()
	defer w.mu.Unlock()
	w.main = nil
	return resp, errors.Join(a.vm.group.LimitPids(req.Pids), w.inside(func() error {
		resp.HasRoots = imageRoots() != nil
		return w.assign(req)
	}))
}

// rename leaves the old name in /etc/hosts, for the programs that remember it.
func (w *workload) rename(name string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.env["HOSTNAME"] == hostname {
		w.env["HOSTNAME"] = name
	}
	return thread.Do(func() error {
		if err := w.enter(unix.CLONE_NEWNS | unix.CLONE_NEWUTS); err != nil {
			return err
		}
		if err := unix.Sethostname([]byte(name)); err != nil {
			return fmt.Errorf("set host name: %w", err)
		}
		hosts, _ := readFile("/etc/hosts") // the workload may have removed it
		return errors.Join(
			replaceFile("/etc/hostname", []byte(name+"\n")),
			replaceFile("/etc/hosts", fmt.Appendf(hosts, "\n%s %s\n", subnet.Guest, name)),
		)
	})
}
