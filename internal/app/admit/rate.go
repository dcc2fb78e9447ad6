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

// A rateLimiter limits the rate of each caller's address. It cannot go by ACL token,
// since only Nomad knows which tokens are real.
type rateLimiter struct {
	perSecond int // zero for no limit

	mu      sync.Mutex
	callers map[netip.Addr]*rate.Limiter
	swept   time.Time
}

func newRateLimiter(perSecond int) *rateLimiter {
	return &rateLimiter{perSecond: perSecond, callers: map[netip.Addr]*rate.Limiter{}}
}

func (r *rateLimiter) allow(remote string) bool {
	if r.perSecond == 0 {
		return true
	}
	from, _ := netip.ParseAddrPort(remote) // callers with no address count as one
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.swept) > burstSeconds*time.Second {
		maps.DeleteFunc(r.callers, func(_ netip.Addr, l *rate.Limiter) bool { return l.Tokens() >= float64(l.Burst()) })
		r.swept = time.Now()
	}
	limiter := r.callers[from.Addr()]
	if limiter == nil {
		limiter = rate.NewLimiter(rate.Limit(r.perSecond), r.perSecond*burstSeconds)
		r.callers[from.Addr()] = limiter
	}
	return limiter.Allow()
}
