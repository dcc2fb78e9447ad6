package admit

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// burstSeconds is how many seconds' worth of requests a caller may send at once.
const burstSeconds = 10

// A throttle limits the rate of each caller's address. Tokens would not do, since
// only Nomad can tell a real one.
type throttle struct {
	perSecond int // zero for no limit

	mu      sync.Mutex
	callers map[netip.Addr]*rate.Limiter
	swept   time.Time
}

func newThrottle(perSecond int) *throttle {
	return &throttle{perSecond: perSecond, callers: map[netip.Addr]*rate.Limiter{}}
}

func (t *throttle) allow(remote string) bool {
	if t.perSecond == 0 {
		return true
	}
	from, _ := netip.ParseAddrPort(remote) // callers with no address count as one
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.swept) > burstSeconds*time.Second {
		maps.DeleteFunc(t.callers, func(_ netip.Addr, l *rate.Limiter) bool { return l.Tokens() >= float64(l.Burst()) })
		t.swept = time.Now()
	}
	limiter := t.callers[from.Addr()]
	if limiter == nil {
		limiter = rate.NewLimiter(rate.Limit(t.perSecond), t.perSecond*burstSeconds)
		t.callers[from.Addr()] = limiter
	}
	return limiter.Allow()
}
