package image

import (
	"fmt"
	"sync"
	"time"
)

// A Stage is what a pull is doing.
type Stage string

// A pull that has work to do reports Pulling at once and then as it goes, and Ready
// at the end. One that falls back on the cache ends with Offline instead. A Notice may
// come at any time, and tells of a wait or of a mirror that failed.
const (
	Pulling Stage = "pulling"
	Ready   Stage = "ready"
	Offline Stage = "offline"
	Notice  Stage = "notice"
)

// Progress is the state of a pull. A terminal can show each one. A sparser log should
// keep those whose Stage differs from the last, and others by their Elapsed time.
type Progress struct {
	Ref                 string
	Stage               Stage
	Bytes, TotalBytes   int64 // of the layers as their source holds them, cached ones included
	Layers, TotalLayers int
	Elapsed             time.Duration
	Reason              string // for Offline and Notice
}

// String returns one line for a person to read.
func (p Progress) String() string {
	const mib = 1 << 20
	switch p.Stage {
	case Ready:
		return fmt.Sprintf("pulled %s in %s", p.Ref, p.Elapsed.Round(10*time.Millisecond))
	case Offline:
		return fmt.Sprintf("the registry is unavailable; using the cached %s: %s", p.Ref, p.Reason)
	case Notice:
		return fmt.Sprintf("pulling %s: %s", p.Ref, p.Reason)
	default:
		return fmt.Sprintf("pulling %s: %.1f of %.1f MiB, %d of %d layers ready",
			p.Ref, float64(p.Bytes)/mib, float64(p.TotalBytes)/mib, p.Layers, p.TotalLayers)
	}
}

const reportEvery = 250 * time.Millisecond

// A meter adds up the progress of a pull's layers and reports it.
type meter struct {
	report func(Progress) // may be nil

	mu          sync.Mutex
	now         Progress
	read        map[*blob]int64
	began, last time.Time
}

func (m *meter) start(blobs []*blob) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.began, m.read = time.Now(), map[*blob]int64{}
	m.now = Progress{Ref: m.now.Ref, TotalLayers: len(blobs)} // another source may have failed half way
	for _, b := range blobs {
		m.now.TotalBytes += b.size
	}
	m.send(Pulling)
}

// advance notes that the first n bytes of b are here.
func (m *meter) advance(b *blob, n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if gain := min(n, b.size) - m.read[b]; gain > 0 {
		m.read[b] += gain
		m.now.Bytes += gain
	}
	if time.Since(m.last) >= reportEvery {
		m.send(Pulling)
	}
}

// done notes that b is in the store.
func (m *meter) done(b *blob) {
	m.mu.Lock()
	m.now.Layers++
	m.mu.Unlock()
	m.advance(b, b.size)
}

// reportReason reports a stage that has a reason.
func (m *meter) reportReason(stage Stage, reason error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if stage == Offline {
		m.now.Stage = Offline // so that Ready does not follow
	}
	if m.report != nil {
		m.report(Progress{Ref: m.now.Ref, Stage: stage, Elapsed: m.now.Elapsed, Reason: printableError{reason}.Error()})
	}
}

// stop silences the meter, which an abandoned request may still reach.
func (m *meter) stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.report = nil
}

func (m *meter) finish() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.now.Stage == Pulling {
		m.send(Ready)
	}
}

func (m *meter) send(stage Stage) {
	m.now.Stage, m.last = stage, time.Now()
	if !m.began.IsZero() {
		m.now.Elapsed = m.last.Sub(m.began)
	}
	if m.report != nil {
		m.report(m.now)
	}
}
