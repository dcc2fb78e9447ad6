package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
)

// feedSize is the size of a ring in feed.h.
const feedSize = 1 << 16

// A ring is a sandbox's own ring buffer, and its reader.
type ring struct {
	*ringbuf.Reader
	buffer *ebpf.Map
}

// newRing gives a key its tally, and a ring of the given size.
func (p *programs) newRing(key uint64, tally any, size uint32) (*ring, error) {
	buffer, err := ebpf.NewMap(&ebpf.MapSpec{Name: "paddock_ring", Type: ebpf.RingBuf, MaxEntries: size})
	if err != nil {
		return nil, fmt.Errorf("create a ring buffer for the eBPF %s: %w", p.name, err)
	}
	reader, err := ringbuf.NewReader(buffer)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open the ring buffer of the eBPF %s: %w", p.name, err), buffer.Close())
	}
	r := &ring{reader, buffer}
	err = p.put(talliesMap, key, tally)
	if err == nil {
		err = p.put(ringsMap, key, buffer)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start the eBPF %s: %w", p.name, err), r.close())
	}
	return r, nil
}

func (r *ring) close() error { return errors.Join(r.Close(), r.buffer.Close()) }

// A feedTally is the struct tally of feed.h.
type feedTally = tripwireTally

// A feed is one sandbox's events, of type T, from programs that report as feed.h says.
type feed[T any] struct {
	*programs
	sandbox  uint64
	ring     *ring
	reported uint64 // of the dropped events
}

// openFeed takes the IDs of the gateway's cgroup, and of any other that will have a tally.
func openFeed[T any](s store, f family, cgroups ...uint64) (*feed[T], error) {
	p, err := s.open(f, cgroups...)
	if err != nil {
		return nil, err
	}
	sandbox := cgroups[0]
	r, err := p.newRing(sandbox, &feedTally{Sandbox: sandbox}, feedSize)
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return &feed[T]{programs: p, sandbox: sandbox, ring: r}, nil
}

// run delivers events, and counts of dropped ones, until the ring is flushed.
func (f *feed[T]) run(deliver func(T), lost func(uint64)) error {
	var rec ringbuf.Record
	for {
		if err := f.ring.ReadInto(&rec); errors.Is(err, ringbuf.ErrFlushed) {
			return f.reportDrops(lost)
		} else if err != nil {
			return err
		}
		var event T
		if _, err := binary.Decode(rec.RawSample, binary.NativeEndian, &event); err != nil {
			return fmt.Errorf("decode eBPF event: %w", err)
		}
		deliver(event)
		if rec.Remaining == 0 {
			if err := f.reportDrops(lost); err != nil {
				return err
			}
		}
	}
}

func (f *feed[T]) reportDrops(lost func(uint64)) error {
	var tally feedTally
	if err := f.maps[talliesMap].Lookup(f.sandbox, &tally); err != nil {
		return fmt.Errorf("read count of dropped events: %w", err)
	}
	if tally.Dropped > f.reported {
		lost(tally.Dropped - f.reported)
		f.reported = tally.Dropped
	}
	return nil
}

func (f *feed[T]) close() error { return errors.Join(f.programs.close(), f.ring.close()) }
