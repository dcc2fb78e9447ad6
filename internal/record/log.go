package record

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// What a workload can cause without limit is counted instead of written once the
// log is this large. Programs give way first, so that starting very many cannot
// hide a connection.
const (
	maxSizeForExec    = 48 << 20
	maxSizeForTraffic = 64 << 20
)

// A Log appends to an audit log. It is safe for concurrent use.
type Log struct {
	mu      sync.Mutex
	file    *os.File // nil once the log has ended
	size    int64
	chain   chain
	dropped uint64
}

// A chain is the state that links one line to the next.
type chain struct {
	seq  uint64
	head string // the hash of the last line
}

func (c chain) next(line []byte) chain {
	sum := sha256.Sum256(bytes.TrimSuffix(line, []byte("\n")))
	return chain{c.seq + 1, hex.EncodeToString(sum[:])}
}

// OpenLog opens the audit log of the record at dir. It continues one whose writer
// died, less any half-written line.
func OpenLog(dir string) (*Log, error) {
	file, err := os.OpenFile(filepath.Join(dir, AuditFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	l := &Log{file: file}
	for line, err := range lines(file) {
		if err != nil {
			break
		}
		l.size, l.chain = l.size+int64(len(line)), l.chain.next(line)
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
	if l.isFullFor(e.Type) || l.write(e) != nil {
		if e.Type == TypeLost {
			l.dropped += e.Count
		} else {
			l.dropped++
		}
	}
}

func (l *Log) isFullFor(t Type) bool {
	switch t {
	case TypeExec, TypeLost:
		return l.size >= maxSizeForExec
	case TypeNet, TypeHTTP:
		return l.size >= maxSizeForTraffic
	}
	return false
}

func (l *Log) write(e Event) error {
	e.Seq, e.Time, e.Prev = l.chain.seq+1, time.Now().UTC(), l.chain.head
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(e); err != nil {
		return err
	}
	// If a full disk takes only part of the line, the next overwrites that.
	if _, err := l.file.WriteAt(line.Bytes(), l.size); err != nil {
		return err
	}
	l.size, l.chain = l.size+int64(line.Len()), l.chain.next(line.Bytes())
	return nil
}

// End closes the log with an event for the result, and sets the result's AuditHead.
func (l *Log) End(r *Result) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var err error
	if l.dropped > 0 {
		err = l.write(Event{Type: TypeLost, Source: Host, Count: l.dropped, Reason: "the log or its disk was full"})
	}
	err = errors.Join(err,
		l.write(Event{Type: TypeEnd, Source: Host, Outcome: r.Outcome, ExitCode: &r.ExitCode, Reason: r.Message}),
		l.file.Truncate(l.size), l.file.Sync(), l.file.Close())
	l.file, r.AuditHead = nil, l.chain.head
	if err != nil {
		return fmt.Errorf("end the audit log: %w", err)
	}
	return nil
}
