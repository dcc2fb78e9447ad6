// Package heap tunes the garbage collector for the processes that every sandbox has.
package heap

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"
)

// startTime is how long a process is taken to be starting. Many sandboxes end first.
const startTime = 2 * time.Second

const (
	// worthCollecting is the least heap to collect at all. The collector's own tables take about as much.
	worthCollecting = 1 << 20
	// worthTrimming is how much must have been allocated since the last trim, for another to be made.
	worthTrimming = 256 << 10
)

// RelaxGC collects garbage less often while the process starts, which makes that faster.
func RelaxGC() {
	usual := debug.SetGCPercent(400)
	time.AfterFunc(startTime, func() { debug.SetGCPercent(usual) })
}

// TrimSoon gives back the memory that a start has used, which the runtime would keep for minutes.
// From then on it does the same after each burst of work, and for the garbage that an idle process
// gathers. It does not poll, so a process that allocates nothing is not woken.
func TrimSoon() { trimming() }

var trimming = sync.OnceFunc(func() { go trimForever() })

func trimForever() {
	awaitQuiet()
	if read(allocatedBytes) < worthCollecting {
		// Go first collects at 4 MiB times this percentage, and trimming starts then.
		usual := debug.SetGCPercent(50)
		awaitCollection()
		debug.SetGCPercent(usual)
		awaitQuiet()
	}
	for {
		debug.FreeOSMemory()
		for trimmedAt := read(allocatedBytes); read(allocatedBytes)-trimmedAt < worthTrimming; {
			awaitCollection()
		}
		awaitQuiet()
	}
}

// awaitQuiet returns when there has been no collection for a while.
func awaitQuiet() {
	for {
		before := read(collections)
		time.Sleep(startTime)
		if read(collections) == before {
			return
		}
	}
}

// These are read as metrics, since [runtime.ReadMemStats] takes half a MiB for good.
const (
	allocatedBytes = "/gc/heap/allocs:bytes"
	collections    = "/gc/cycles/total:gc-cycles"
)

func read(metric string) uint64 {
	samples := []metrics.Sample{{Name: metric}}
	metrics.Read(samples)
	return samples[0].Value.Uint64()
}

// awaitCollection returns after the next collection. Once there has been one, Go makes another at least every two minutes.
func awaitCollection() {
	collected := make(chan struct{})
	runtime.AddCleanup(new(*byte), func(c chan struct{}) { close(c) }, collected)
	<-collected
}
