package egress

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A budget is what a task has used of one credential.
type budget struct {
	plan.Credential
	pace *rate.Limiter

	mu               sync.Mutex
	requests, tokens int
}

func newBudget(c plan.Credential) *budget {
	b := &budget{Credential: c, pace: rate.NewLimiter(rate.Inf, 0)}
	if n := c.MaxRequestsPerMinute; n > 0 {
		b.pace = rate.NewLimiter(rate.Limit(float64(n)/60), n)
	}
	return b
}

// take counts a request, or returns a refusal. One that is then not sent is given back.
func (b *budget) take() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.MaxTokens > 0 && b.tokens >= b.MaxTokens {
		return denyf(plan.DenyTokenBudget, "the task has used %d tokens, and credential %q permits %d; the operator can raise max_tokens in that credential's block", b.tokens, b.Name, b.MaxTokens)
	}
	if b.MaxRequests > 0 && b.requests >= b.MaxRequests {
		return denyf(plan.DenyRequestBudget, "the task has used all %d requests of credential %q; the operator can raise max_requests in that credential's block", b.MaxRequests, b.Name)
	}
	if !b.pace.Allow() {
		wait := time.Duration((1-b.pace.Tokens())/float64(b.pace.Limit())*float64(time.Second)).Truncate(time.Second) + time.Second
		reason := fmt.Sprintf("credential %q permits %d requests a minute; try again in %s, or have the operator raise max_requests_per_minute",
			b.Name, b.MaxRequestsPerMinute, wait)
		return denial{code: plan.DenyRequestRate, reason: reason, retryAfter: wait}
	}
	b.requests++
	return nil
}

func (b *budget) giveBack() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests--
}

// charge adds to the tokens used. They never go down, whatever the gateway says.
func (b *budget) charge(tokens int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.tokens += max(tokens, 0)
}
