// Package e2b is E2B's control plane over a fleet, and the door to each sandbox's
// commands, files and ports.
//
// It has no database. A sandbox is started for nobody, and becomes a key's when its
// supervisor accepts that key's labels in the place of none. All that a [Server] holds
// in memory is a cache of those labels.
package e2b

import (
	"context"
	"log/slog"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
)

// surveyInterval is how soon the server learns of what it did not do itself.
const surveyInterval = 10 * time.Second

// Config is the operator's settings.
type Config struct {
	Client *client.Client
	// Snapshots is this machine's store. It is nil if the fleet is a cluster's.
	Snapshots *snapshot.Store
	// Keys must each have a namespace.
	Keys      apikey.Keys
	Templates []policy.Template
	// Base is the request, but for its image, when a caller names an image.
	Base policy.Request
	// Domain is what callers put after PORT-ID to reach a sandbox's port.
	Domain string
	Log    *slog.Logger
}

// A Server is an http.Handler.
type Server struct {
	Config
	api       *http.ServeMux
	roster    roster
	pools     []*pool
	accounts  map[string]*account // by the name of their key
	open      sync.RWMutex        // each start holds it for reading, and Run takes it for good
	starting  sync.Map            // the names of those that are not yet in the roster or a pool
	repeats   singleflight.Group
	strangers *rate.Limiter // of requests that are costly to refuse
}

// An account is what one key has in progress.
type account struct {
	key *apikey.Key
	// starts holds a token for each. No other key waits for them, since a registry that
	// the caller names can make a start as slow as it likes.
	starts chan struct{}

	mu     sync.Mutex
	saving int // snapshots
}

// New returns a server that knows the sandboxes that earlier ones have left.
func New(ctx context.Context, config Config) (*Server, error) {
	s := &Server{Config: config, accounts: map[string]*account{}, strangers: rate.NewLimiter(100, 200)}
	maxStarts := 4 * runtime.NumCPU()
	if config.Snapshots == nil {
		maxStarts = policy.MaxWarm // the fleet knows what Nomad can take
	}
	for _, key := range s.Keys {
		s.accounts[key.Name] = &account{key: key, starts: make(chan struct{}, maxStarts)}
	}
	s.roster = roster{byName: map[[2]string]*tenancy{}, reserved: map[string]int{}}
	s.api = s.routes()
	for _, namespace := range s.namespaces() {
		for _, t := range s.Templates {
			if t.Warm > 0 && t.Serves(namespace) {
				t.Request.Namespace = namespace
				s.pools = append(s.pools, newPool(s, t))
			}
		}
		if err := s.survey(ctx, namespace); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *Server) namespaces() (namespaces []string) {
	for _, key := range s.Keys {
		namespaces = append(namespaces, key.Namespace)
	}
	slices.Sort(namespaces)
	return slices.Compact(namespaces)
}

// Run keeps the pools full and the cache true until ctx ends. It then removes the
// sandboxes that are nobody's, waits until each start in progress is complete or undone,
// and leaves the rest running.
func (s *Server) Run(ctx context.Context) {
	defer s.open.Lock()
	var pools sync.WaitGroup
	defer pools.Wait()
	for _, p := range s.pools {
		pools.Go(func() { p.run(ctx) })
	}
	for tick := time.Tick(surveyInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		for _, namespace := range s.namespaces() {
			if err := s.survey(ctx, namespace); err != nil && ctx.Err() == nil {
				s.Log.Warn("sandboxes cannot be listed", "namespace", namespace, "error", err)
			}
		}
	}
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if to, ok := targetOf(r); ok {
		s.pass(w, r, to)
	} else {
		s.api.ServeHTTP(w, r)
	}
}
