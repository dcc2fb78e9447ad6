package ebpf

import (
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// A tracepoint runs its program for the whole machine, so all sandboxes hold the same link to
// it. The link goes with the last of them, however that ends.
type tracepoint struct{ name, program string }

// linkIDs are how another process finds a link. The kernel may have reused the link's ID, but
// not that of the program, which is pinned.
type linkIDs struct {
	Link    link.ID
	Program ebpf.ProgramID
}

func (t tracepoint) attach(program *ebpf.Program) (link.Link, error) {
	for tries := 1000; ; tries-- {
		l, err := t.tryAttach(program)
		// The link of a process that was killed loses its ID just before it is detached.
		if !errors.Is(err, unix.EEXIST) || tries == 0 {
			return l, err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (t tracepoint) tryAttach(program *ebpf.Program) (link.Link, error) {
	if program.Type() == ebpf.Tracing { // which was loaded for its tracepoint
		return link.AttachTracing(link.TracingOptions{Program: program})
	}
	return link.AttachRawTracepoint(link.RawTracepointOptions{Name: t.name, Program: program})
}

// shareLink holds the link of the family's tracepoint with the given index, which it attaches
// if nobody has. The directory must be locked.
func (p *programs) shareLink(index uint32, t tracepoint) error {
	var ids linkIDs
	if err := p.maps[linksMap].Lookup(index, &ids); err != nil {
		return err
	}
	if l, err := link.NewFromID(ids.Link); err == nil {
		if info, err := l.Info(); err == nil && info.Program == ids.Program {
			p.links = append(p.links, l)
			return nil
		}
		_ = l.Close()
	} else if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EAGAIN) {
		return err // a second link would report everything twice
	}

	program, err := p.openProgram(t.program)
	if err != nil {
		return err
	}
	defer program.Close()
	l, err := t.attach(program)
	if err != nil {
		return err
	}
	p.links = append(p.links, l)
	info, err := l.Info()
	if err != nil {
		return err
	}
	return p.maps[linksMap].Put(index, linkIDs{info.ID, info.Program})
}

// skipped returns how often the kernel has ever skipped one of the attached programs.
func (p *programs) skipped() (total uint64, err error) {
	for _, l := range p.links {
		n, err := recursionMisses(l)
		if err != nil {
			return 0, fmt.Errorf("read the statistics of the eBPF %s: %w", p.name, err)
		}
		total += n
	}
	return total, nil
}

func recursionMisses(l link.Link) (uint64, error) {
	info, err := l.Info()
	if err != nil {
		return 0, err
	}
	program, err := ebpf.NewProgramFromID(info.Program)
	if err != nil {
		return 0, err
	}
	defer program.Close()
	stats, err := program.Stats()
	if err != nil {
		return 0, err
	}
	return stats.RecursionMisses, nil
}
