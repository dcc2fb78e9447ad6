package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The timeline counts events in a fixed number of slots, so that its size does not
// depend on theirs.
const slots = 120

// The lanes of the timeline.
const (
	noLane = iota - 1
	programLane
	fileLane
	networkLane
	requestLane
	alarmLane
)

func laneOf(e record.Event) int {
	if e.IsAlarming() {
		return alarmLane
	}
	switch e.Type {
	case record.TypeExec, record.TypeSession:
		return programLane
	case record.TypeFile:
		return fileLane
	case record.TypeNet, record.TypeDNS, record.TypeClose:
		return networkLane
	case record.TypeHTTP:
		return requestLane
	}
	return noLane
}

// A mark counts the events of one lane in a short span. Its age and number are the first one's.
type mark struct {
	age          time.Duration
	event, count int
}

func (m mark) plus(other mark) mark {
	if m.count == 0 || other.event < m.event {
		m.age, m.event = other.age, other.event
	}
	m.count += other.count
	return m
}

// maxMarks leaves each lane many marks to a slot.
const maxMarks = 1 << 14

// marks double the length of their spans whenever there are too many. The zero value has none.
type marks struct {
	bySpan map[span]mark
	shift  int // a span is 1<<shift nanoseconds
}

type span struct {
	lane  int
	index time.Duration
}

func (ms *marks) add(lane int, m mark) {
	if lane == noLane {
		return
	}
	if ms.bySpan == nil {
		ms.bySpan = map[span]mark{}
	}
	at := span{lane, m.age >> ms.shift}
	ms.bySpan[at] = ms.bySpan[at].plus(m)
	for len(ms.bySpan) > maxMarks {
		merged := map[span]mark{}
		for at, m := range ms.bySpan {
			at.index >>= 1
			merged[at] = merged[at].plus(m)
		}
		ms.bySpan, ms.shift = merged, ms.shift+1
	}
}

type timeline struct {
	Slots int
	Lanes []lane
	Ticks []string
}

type lane struct {
	Name, Class string
	Bars        []bar
}

// A bar counts the events of one slot. Its height is at most 1, and Row is where its events begin in their list.
type bar struct {
	Slot, Count, Row int
	Top, Height      string
	At               string
}

func (r *Report) length() time.Duration { return max(time.Millisecond, r.ended.Sub(r.began)) }

func (r *Report) timeline() timeline {
	t := timeline{Slots: slots, Lanes: []lane{
		{Name: "Programs", Class: "programs"}, {Name: "Files", Class: "files"}, {Name: "Network", Class: "network"},
		{Name: "Requests", Class: "requests"}, {Name: "Denials, limits", Class: "alarms"},
	}}
	for i := range time.Duration(5) {
		t.Ticks = append(t.Ticks, record.FormatDuration(r.length()/4*i))
	}
	var sums [alarmLane + 1][slots]mark
	for at, m := range r.marks.bySpan {
		sum := &sums[at.lane][min(slots-1, int(slots*m.age.Seconds()/r.length().Seconds()))]
		*sum = sum.plus(m)
	}
	for i := range t.Lanes {
		most := slices.MaxFunc(sums[i][:], func(a, b mark) int { return a.count - b.count }).count
		for slot, m := range sums[i] {
			if m.count > 0 {
				height := 0.3 + 0.7*math.Sqrt(float64(m.count)/float64(most)) // so that one event shows beside thousands
				t.Lanes[i].Bars = append(t.Lanes[i].Bars, bar{
					Slot: slot, Count: m.count, Row: r.rowOf(m.event), At: record.FormatDuration(m.age),
					Top: fmt.Sprintf("%.2f", 1-height), Height: fmt.Sprintf("%.2f", height),
				})
			}
		}
	}
	return t
}

// rowOf returns the index of an event in their list, once that is made, or else of the next that it has.
func (r *Report) rowOf(event int) int {
	rows := r.events.entries
	i, _ := slices.BinarySearchFunc(rows, event, func(e *entry[struct{}], event int) int { return e.number - event })
	return min(i, len(rows)-1)
}

type sample struct {
	age time.Duration
	summary.Usage
}

func (s sample) coresSince(from sample) float64 {
	return float64(s.CPU-from.CPU) / float64(s.age-from.age)
}

const (
	// maxSamples is more than a plot has pixels.
	maxSamples = 1024
	// cpuSpan is the least time over which CPU use is averaged. Over less, the scheduler's bursts would seem to break the limit.
	cpuSpan = 400 * time.Millisecond
)

// samples keep every other one whenever there are too many, and the peaks of all. The zero value has none.
type samples struct {
	kept         []sample
	count, shift int // one in 1<<shift is kept
	last, from   sample
	peakCores    float64
	peakMemory   float64
}

func (ss *samples) add(s sample) {
	if ss.count == 0 {
		ss.from = s
	}
	if s.age-ss.from.age >= cpuSpan {
		ss.peakCores, ss.from = max(ss.peakCores, s.coresSince(ss.from)), s
	}
	ss.last, ss.peakMemory = s, max(ss.peakMemory, float64(s.Memory), float64(s.PeakMemory))
	if ss.count%(1<<ss.shift) == 0 {
		ss.kept = append(ss.kept, s)
	}
	ss.count++
	if len(ss.kept) == maxSamples {
		for i := range maxSamples / 2 {
			ss.kept[i] = ss.kept[2*i]
		}
		ss.kept, ss.shift = ss.kept[:maxSamples/2], ss.shift+1
	}
}

func (r *Report) lastUsage(result *record.Result) summary.Usage {
	if result != nil && result.Usage != (summary.Usage{}) {
		return result.Usage
	}
	return r.samples.last.Usage
}

// A plot is drawn in a square of 100 by 100, which the page stretches.
type plot struct {
	Name, Peak, Limit, Length string
	Line, Area                string  // SVG points
	LimitY                    float64 // if there is a Limit
}

type point struct {
	age   time.Duration
	value float64
}

func (r *Report) plots(result *record.Result) []plot {
	if r.samples.count == 0 {
		return nil
	}
	if result == nil {
		result = new(record.Result) // whose limits are not known yet
	}
	last, limits := r.lastUsage(result), result.Plan.Limits
	last.Memory = r.samples.last.Memory // the final usage has no current memory
	samples := append(slices.Clone(r.samples.kept), sample{r.length(), last})

	var cpu, memory, output []point
	from := samples[0]
	for _, s := range samples {
		if s.age-from.age >= min(cpuSpan, r.length()/2) {
			cores := s.coresSince(from)
			cpu, from = append(cpu, point{from.age, cores}, point{s.age, cores}), s
		}
		memory = append(memory, point{s.age, float64(s.Memory)})
		output = append(output, point{s.age, float64(s.Output)})
	}
	if limits.Output == plan.Unlimited {
		limits.Output = 0
	}
	cores := func(n float64) string { return fmt.Sprintf("%.2f cores", n) }
	return []plot{
		r.plot("CPU", cpu, r.samples.peakCores, limits.MaxCPUs(), cores),
		r.plot("Memory", memory, max(r.samples.peakMemory, float64(last.PeakMemory)), float64(limits.Memory), record.FormatBytes),
		r.plot("Output", output, 0, float64(limits.Output), record.FormatBytes),
	}
}

// plot draws points under a limit, unless that is zero. Peak is a maximum that the samples may have missed.
func (r *Report) plot(name string, points []point, peak, limit float64, format func(float64) string) plot {
	for _, p := range points {
		peak = max(peak, p.value)
	}
	y := func(value float64) float64 { return math.Round(1000-920*max(0, value)/max(peak, limit, 1e-9)) / 10 }
	x := func(p point) float64 { return 100 * p.age.Seconds() / r.length().Seconds() }
	p := plot{Name: name, Peak: format(peak), Length: record.FormatDuration(r.length())}
	if limit > 0 {
		p.Limit, p.LimitY = format(limit), y(limit)
	}
	if len(points) > 0 {
		var line strings.Builder
		for _, at := range points {
			fmt.Fprintf(&line, "%.2f,%g ", x(at), y(at.value))
		}
		p.Line = line.String()
		p.Area = fmt.Sprintf("%.2f,100 %s%.2f,100", x(points[0]), p.Line, x(points[len(points)-1]))
	}
	return p
}
