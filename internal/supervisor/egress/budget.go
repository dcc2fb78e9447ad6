package egress

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A credentialBudget is what a task has used of one credential.
type credentialBudget struct {
	plan.Credential
	limiter *rate.Limiter

	mu               sync.Mutex
	requests, tokens int
}

func newCredentialBudget(c plan.Credential) *credentialBudget {
	b := &credentialBudget{Credential: c, limiter: rate.NewLimiter(rate.Inf, 0)}
	if n := c.MaxRequestsPerMinute; n > 0 {
		b.limiter = rate.NewLimiter(rate.Limit(float64(n)/60), n)
	}
	return b
}

// take counts a request, or returns a denial. The caller refunds one that it does not send.
func (b *credentialBudget) take() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.MaxTokens > 0 && b.tokens >= b.MaxTokens {
		return denyf(plan.DenyTokenBudget, "the task has used %d tokens, and credential %q permits %d; the operator can raise max_tokens in that credential's block", b.tokens, b.Name, b.MaxTokens)
	}
	if b.MaxRequests > 0 && b.requests >= b.MaxRequests {
		return denyf(plan.DenyRequestBudget, "the task has used all %d requests of credential %q; the operator can raise max_requests in that credential's block", b.MaxRequests, b.Name)
	}
	if !b.limiter.Allow() {
		wait := time.Duration((1-b.limiter.Tokens())/float64(b.limiter.Limit())*float64(time.Second)).Truncate(time.Second) + time.Second
		reason := fmt.Sprintf("credential %q permits %d requests a minute; try again in %s, or have the operator raise max_requests_per_minute",
			b.Name, b.MaxRequestsPerMinute, wait)
		return denial{code: plan.DenyRequestRate, reason: reason, retryAfter: wait}
	}
	b.requests++
	return nil
}

func (b *credentialBudget) refund() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests--
}

// charge adds to the tokens used. They never go down, whatever the gateway says.
func (b *credentialBudget) charge(tokens int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.tokens += max(tokens, 0)
}
