package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// A quota is a part of the log's space. Each type of event counts against one, so that a
// flood of some cannot crowd out the others. What does not fit is counted.
type quota struct {
	name string
	size int64
}

func quotaFor(e Event) quota {
	kind := e.Type
	if kind == TypeLost && e.Of != "" {
		kind = e.Of
	} else if kind == TypeLost && e.Source == Guest {
		kind = TypeSyscall
	}
	switch kind {
	case TypeExec, TypeExit, TypeCounts:
		return quota{"processes", 32 << 20}
	case TypeFile, TypeSocket, TypeSyscall:
		return quota{"system calls", 48 << 20}
	case TypeNet, TypeDNS, TypeClose:
		return quota{"connections", 32 << 20}
	case TypeHTTP: // not approvals, which are few and must survive a flood of requests
		return quota{"requests", 32 << 20}
	}
	return quota{"the sandbox's life", 16 << 20}
}

// A Log appends to an audit log. It is safe for concurrent use.
type Log struct {
	mu      sync.Mutex
	file    *os.File // nil once the log has ended
	end     Cursor
	used    map[quota]int64
	dropped map[Type]uint64

	overflowed chan struct{}
	overflow   func()
}

// OpenLog opens the audit log of the record at dir. It continues one whose writer
// died, and drops any half-written line.
func OpenLog(dir string) (*Log, error) {
	file, err := os.OpenFile(filepath.Join(dir, AuditFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the audit log: %w", err)
	}
	l := &Log{file: file, used: map[quota]int64{}, dropped: map[Type]uint64{}, overflowed: make(chan struct{})}
	l.overflow = sync.OnceFunc(func() { close(l.overflowed) })
	for line, err := range lines(file) {
		if err != nil {
			break
		}
		l.end.pass(line)
	}
	return l, nil
}

// Add appends an event, or counts it as dropped if there is no room.
func (l *Log) Add(e Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil {
		return
	}
	kind, count := e.Type, uint64(1)
	if e.Type == TypeLost {
		kind, count = e.Of, e.Count
		l.overflow()
	}
	q, before := quotaFor(e), l.end.Offset
	written := l.used[q] < q.size
	if written {
		written = l.write(e) == nil
	}
	if !written {
		// A guest could claim a loss so great that the count wraps around.
		l.dropped[kind] += min(count, math.MaxUint64-l.dropped[kind])
		l.overflow()
		return
	}
	l.used[q] += l.end.Offset - before
	if l.used[q] >= q.size {
		// Say so now, in case the writer dies before it can record the count.
		reason := fmt.Sprintf("the log's %d MiB for %s are full, so more such events are only counted", q.size>>20, q.name)
		_ = l.write(Event{Type: TypeLimit, Source: Host, Limit: "audit", Reason: reason})
	}
}

// Overflowed is closed when an event is first dropped, or reported as lost.
func (l *Log) Overflowed() <-chan struct{} { return l.overflowed }

func (l *Log) write(e Event) error {
	e.Seq, e.Time, e.Prev = l.end.Seq+1, time.Now().UTC(), l.end.Head
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(e.redacted()); err != nil {
		return err
	}
	// If a full disk takes only part of the line, the next overwrites that.
	if _, err := l.file.WriteAt(line.Bytes(), l.end.Offset); err != nil {
		return err
	}
	l.end.pass(line.Bytes())
	return nil
}

// End closes the log with an event for the result, and sets the result's AuditHead.
func (l *Log) End(r *Result) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := retryWhileDiskFull(func() error {
		for _, kind := range slices.Sorted(maps.Keys(l.dropped)) {
			if err := l.write(Event{Type: TypeLost, Source: Host, Of: kind, Count: l.dropped[kind], Reason: "the log or its disk was full"}); err != nil {
				return err
			}
			delete(l.dropped, kind)
		}
		return l.write(Event{Type: TypeEnd, Source: Host, Outcome: r.Outcome, ExitCode: &r.ExitCode, Reason: r.Message})
	})
	err = errors.Join(err, l.file.Truncate(l.end.Offset))
	err = errors.Join(err, l.file.Sync())
	err = errors.Join(err, l.file.Close())
	l.file, r.AuditHead = nil, l.end.Head
	if err != nil {
		return fmt.Errorf("end the audit log: %w", err)
	}
	return nil
}

// diskFullTimeout is how long each step in ending a record waits for a full disk.
const diskFullTimeout = 10 * time.Second

// retryWhileDiskFull repeats write for as long as the disk is full, up to diskFullTimeout.
func retryWhileDiskFull(write func() error) error {
	for deadline := time.Now().Add(diskFullTimeout); ; time.Sleep(100 * time.Millisecond) {
		if err := write(); !errors.Is(err, syscall.ENOSPC) || time.Now().After(deadline) {
			return err
		}
	}
}
