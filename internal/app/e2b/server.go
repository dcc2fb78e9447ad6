// Package e2b serves E2B's API: its control plane, and a proxy to each sandbox's commands,
// files and ports.
//
// It has no database. A sandbox starts without an owner, and is assigned to an API key by
// setting labels on its supervisor, on condition that it has no owner yet. So any number of
// servers can share sandboxes, and all that a [Server] holds in memory is a cache of those labels.
package e2b

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
)

// reconcileInterval is how soon the server learns of what it did not do itself.
const reconcileInterval = 10 * time.Second

// Config is the operator's settings.
type Config struct {
	Client *client.Client
	// Keys must each have a namespace.
	Keys      apikey.Keys
	Templates []policy.Template
	// Base is the request, but for its image, when a caller names an image.
	Base policy.Request
	// PolicyPath is the policy that the client starts sandboxes under, if it has one of its own.
	PolicyPath string
	// Domain is what callers put after PORT-ID to reach a sandbox's port.
	Domain string
	Log    *slog.Logger
}

// A Server is an http.Handler.
type Server struct {
	Config
	api   *http.ServeMux
	index index
	// scout has connections of its own, for a first look at sandboxes that may never be asked for.
	scout    *client.Client
	pools    map[string]*pool    // by ID
	accounts map[string]*account // by the name of their key

	shutdown sync.RWMutex       // each start and each build holds it for reading, and Run locks it as it returns
	starting sync.Map           // names that are in neither the index nor a pool yet, which reconcile skips
	creates  singleflight.Group // by owner and Idempotency-Key
	revivals singleflight.Group // by namespace and ID
	// building is the context of builds, which outlive their requests. Run ends it.
	building     context.Context
	stopBuilding func()
	uploadSecret string
	// signedURLs limits requests that name no sandbox, since each is checked against them all.
	signedURLs *rate.Limiter
}

// An account is what one key has in progress.
type account struct {
	key *apikey.Key
	// starts holds a token for each start. Every key has its own, since a registry that the
	// caller names can make a start as slow as it likes.
	starts chan struct{}

	mu     sync.Mutex
	saving int // how many snapshots

	builds  buildList
	uploads uploadList
	catalog catalog

	// volumes is held while a sandbox of the server's own has one of the key's volumes.
	volumes *semaphore.Weighted
}

// New returns a server that knows the sandboxes that earlier ones have left.
func New(ctx context.Context, config Config) (*Server, error) {
	s := &Server{
		Config:     config,
		index:      index{byName: map[indexKey]*sandbox{}, saved: map[string][]*savedSandbox{}, reserved: map[string]int{}},
		scout:      config.Client.Separate(),
		pools:      map[string]*pool{},
		accounts:   map[string]*account{},
		signedURLs: rate.NewLimiter(100, 200),
	}
	s.building, s.stopBuilding = context.WithCancel(context.WithoutCancel(ctx))
	s.uploadSecret = rand.Text()
	maxStarts := 4 * runtime.NumCPU()
	if s.Client.SnapshotStore() == nil {
		maxStarts = policy.MaxWarm // this is a cluster, whose client has a limit of its own
	}
	for _, key := range s.Keys {
		s.accounts[key.Name] = &account{key: key, starts: make(chan struct{}, maxStarts), volumes: semaphore.NewWeighted(1)}
		s.accounts[key.Name].builds = buildList{latest: map[string]*templateBuild{}, running: make(chan struct{}, maxRunningBuilds)}
	}
	s.api = s.routes()
	for _, namespace := range s.namespaces() {
		for _, t := range s.Templates {
			if t.Warm > 0 && t.Serves(namespace) {
				t.Request.Namespace = namespace
				s.addPools(t)
			}
		}
		if err := s.reconcile(ctx, namespace); err != nil {
			s.scout.Close()
			return nil, err
		}
		s.loadSaved(ctx, namespace)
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

// Run keeps the pools full and the index up to date until ctx ends. It then removes the
// warm sandboxes, ends the builds, and waits until each start in progress is complete or undone. Callers' sandboxes go on.
func (s *Server) Run(ctx context.Context) {
	defer s.shutdown.Lock()
	defer s.scout.Close()
	defer s.stopBuilding()
	var pools sync.WaitGroup
	defer pools.Wait()
	for _, p := range s.pools {
		pools.Go(func() { p.run(ctx) })
	}
	for sleep(ctx, nil, reconcileInterval) {
		for _, a := range s.accounts {
			a.uploads.drop(uploadLife)
		}
		for _, namespace := range s.namespaces() {
			if err := s.reconcile(ctx, namespace); err != nil && ctx.Err() == nil {
				s.Log.Warn("sandboxes cannot be listed", "namespace", namespace, "error", err)
			}
		}
	}
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if to, ok := targetOf(r); ok {
		s.serveTarget(w, r, to)
	} else {
		s.api.ServeHTTP(w, r)
	}
}
