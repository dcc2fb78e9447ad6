package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf/link"
)

// An Audit reports the programs that the processes of one cgroup start.
type Audit struct {
	objects auditObjects
	feed    *feed
	link    link.Link
}

// An Exec is the start of a program. Its strings are arbitrary bytes.
type Exec struct {
	Path string
	Argv []string
	// Truncated says that Argv is only the first 16 KiB of the arguments.
	Truncated bool
	// PID and PPID are as the process sees them. PPID is zero if the parent is
	// outside its pid namespace.
	PID, PPID uint32
	// UID is as the kernel's first user namespace sees it.
	UID uint32
}

// NewAudit starts to collect events from the version 2 cgroup with the given ID.
func NewAudit(cgroup uint64) (*Audit, error) {
	a := new(Audit)
	spec, err := loadAudit()
	if err == nil {
		err = spec.Variables["watched_cgroup"].Set(cgroup)
	}
	if err == nil {
		err = spec.LoadAndAssign(&a.objects, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("load eBPF audit: %w", err)
	}

	a.link, err = link.AttachRawTracepoint(link.RawTracepointOptions{
		Name: "sched_process_exec", Program: a.objects.PaddockExec,
	})
	if err != nil {
		_ = a.objects.Close()
		return nil, fmt.Errorf("attach eBPF audit: %w", err)
	}
	if a.feed, err = newFeed(a.objects.PaddockEvents, a.objects.PaddockDropped); err != nil {
		_ = errors.Join(a.link.Close(), a.objects.Close())
		return nil, err
	}
	return a, nil
}

// Watch reports events in order, and the number of those that came too fast to
// report, until Flush is called.
func (a *Audit) Watch(exec func(Exec), lost func(uint64)) error {
	return a.feed.run(func(sample []byte) error {
		var h auditExecHeader
		n, err := binary.Decode(sample, binary.NativeEndian, &h)
		if err != nil {
			return fmt.Errorf("decode exec event: %w", err)
		}
		data := string(sample[n:])
		exec(Exec{
			Path:      data[:h.PathSize],
			Argv:      strings.Split(strings.TrimSuffix(data[h.PathSize:], "\x00"), "\x00"),
			Truncated: h.Truncated != 0,
			PID:       h.Pid,
			PPID:      h.Ppid,
			UID:       h.Uid,
		})
		return nil
	}, lost)
}

// Flush makes Watch return once it has reported all that has happened so far.
func (a *Audit) Flush() error { return a.feed.ring.Flush() }

// Close detaches the audit.
func (a *Audit) Close() error {
	return errors.Join(a.link.Close(), a.feed.ring.Close(), a.objects.Close())
}
