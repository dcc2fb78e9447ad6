package process

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	firstRealTime = 34 // SIGRTMIN, as the C library counts
	lastSignal    = 64
)

// ParseSignal understands a signal's number, or its name in any case, with or
// without "SIG".
func ParseSignal(name string) (syscall.Signal, error) {
	short := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(name)), "SIG")
	if sig := unix.SignalNum("SIG" + short); sig != 0 {
		return sig, nil
	}
	base := 0
	if offset, ok := strings.CutPrefix(short, "RTMIN+"); ok {
		base, short = firstRealTime, offset
	}
	if n, err := strconv.ParseUint(short, 10, 8); err == nil && base+int(n) > 0 && base+int(n) <= lastSignal {
		return syscall.Signal(base + int(n)), nil
	}
	return 0, fmt.Errorf("unknown signal %q; use a name such as SIGTERM", name)
}
