// Package heap keeps down the memory of the processes of which a host has hundreds.
package heap

import (
	"runtime/debug"
	"time"
)

// TrimSoon gives back the memory that a start has used, which the runtime would keep
// for minutes. It waits a little, as many sandboxes end first.
func TrimSoon() { time.AfterFunc(2*time.Second, debug.FreeOSMemory) }
