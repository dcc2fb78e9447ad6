// Package heap tunes the garbage collector for the processes that every sandbox has.
package heap

import (
	"runtime/debug"
	"time"
)

// startTime is how long a process is taken to be starting. Many sandboxes end first.
const startTime = 2 * time.Second

// RelaxGC collects garbage less often while the process starts, which makes that faster.
func RelaxGC() {
	usual := debug.SetGCPercent(400)
	time.AfterFunc(startTime, func() { debug.SetGCPercent(usual) })
}

// TrimSoon gives back the memory that a start has used, which the runtime would keep
// for minutes.
func TrimSoon() { time.AfterFunc(startTime, debug.FreeOSMemory) }
