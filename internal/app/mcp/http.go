package mcp

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
)

// Path is where Handler serves.
const Path = "/mcp"

// keyField is where a request's token has its [apikey.Key].
const keyField = "key"

// Handler serves streamable HTTP to callers whose bearer token is one of keys. A session
// belongs to the key that opened it, and ends when it has had no request for idle.
func (s *Server) Handler(keys apikey.Keys, idle time.Duration) http.Handler {
	sessions := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return s.mcp }, &mcp.StreamableHTTPOptions{
		SessionTimeout: idle, MaxRequestBodyBytes: maxRequest,
		// DNS rebinding gains nothing without a key, and the check would refuse a reverse proxy's Host.
		DisableLocalhostProtection: true,
	})
	authenticate := auth.RequireBearerToken(func(_ context.Context, secret string, _ *http.Request) (*auth.TokenInfo, error) {
		key, ok := keys.Find(secret)
		if !ok {
			return nil, fmt.Errorf("%w: it is not in the server's --api-key-file", auth.ErrInvalidToken)
		}
		return &auth.TokenInfo{UserID: key.Name, Extra: map[string]any{keyField: key}}, nil
	}, &auth.RequireBearerTokenOptions{AllowMissingExpiration: true})

	mux := http.NewServeMux()
	mux.Handle(Path, http.NewCrossOriginProtection().Handler(authenticate(limitRate(sessions))))
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "MCP is served at "+Path, http.StatusNotFound)
	})
	return mux
}

func limitRate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if key := auth.TokenInfoFromContext(r.Context()).Extra[keyField].(*apikey.Key); !key.Allow() {
			w.Header().Set("Retry-After", "1")
			http.Error(w, "the API key is over its requests_per_second", http.StatusTooManyRequests)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// keyOf returns nil for a request that did not come over HTTP.
func keyOf(req mcp.Request) *apikey.Key {
	if extra := req.GetExtra(); extra != nil && extra.TokenInfo != nil {
		return extra.TokenInfo.Extra[keyField].(*apikey.Key)
	}
	return nil
}

// quotas counts each key's sandboxes. The nil key has no limit.
type quotas struct {
	mu   sync.Mutex
	used map[*apikey.Key]int
}

func (q *quotas) take(key *apikey.Key) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if key != nil && q.used[key] >= key.MaxSandboxes {
		return fmt.Errorf("the API key %s is at its max_sandboxes of %d; end one of its sessions, and try again", key.Name, key.MaxSandboxes)
	}
	q.used[key]++
	return nil
}

func (q *quotas) release(key *apikey.Key) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used[key]--
}
