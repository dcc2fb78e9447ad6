// Package service is a [node.Node] in a Nomad cluster. It starts tasks' sandboxes and waits
// for them, follows the policy, probes isolations, keeps and exports records, relays remote
// callers and removes what tasks leave. It knows nothing of Nomad's plugin protocol.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/export"
	"github.com/paddock-sandbox/paddock/internal/node/health"
	"github.com/paddock-sandbox/paddock/internal/node/policysource"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/node/search"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

const (
	sweepInterval = 30 * time.Second
	pruneInterval = 10 * time.Minute
)

// A Service is a node as the operator configured it. It is safe for concurrent use.
type Service struct {
	node.Node
	Health  *health.Monitor
	Records *retention.Store
	// Vault lacks an identity, which each task brings.
	Vault vault.Config

	source         *policysource.Source
	searcher       *search.Searcher
	metrics        *export.Metrics // nil without an address
	metricsAddress string
	log            hclog.Logger
}

// New checks the configuration, and has no effect on the host.
func New(c Config, log hclog.Logger) (*Service, error) {
	host, err := c.host()
	if err != nil {
		return nil, err
	}
	s := &Service{
		Health: health.NewMonitor(host, func(isolation plan.Isolation, err error) {
			log.Error("a probe sandbox failed", "isolation", isolation, "error", err)
		}),
		Vault:  c.vault(),
		source: policysource.NewDurable(c.Policy, filepath.Join(host.StateDir, policyBackup)),
		log:    log,
	}
	spares, err := sandbox.NewSpares(*cmp.Or(c.Spares, new(sandbox.DefaultSpares)))
	if err != nil {
		return nil, fmt.Errorf("spares: %w", err)
	}
	s.Node = node.Node{Host: host, Policy: s.currentPolicy, Permission: s.permission, Spares: spares}
	if err := s.configureRecords(*cmp.Or(c.Records, new(recordsConfig))); err != nil {
		return nil, err
	}
	return s, nil
}

// Run follows the policy, delivers records, serves metrics, trims the caches and sweeps, until ctx ends.
func (s *Service) Run(ctx context.Context) {
	go s.followPolicy(ctx)
	go every(ctx, pruneInterval, func() {
		if _, err := node.PruneCaches(ctx, s.Host); err != nil && ctx.Err() == nil {
			s.log.Warn("could not trim the caches", "error", err)
		}
	})
	go every(ctx, sweepInterval, func() {
		if err := s.sweep(ctx); err != nil {
			s.log.Warn("could not remove what collected allocations left", "error", err)
		}
	})
	if s.Host.Sharing.Repository != "" {
		go every(ctx, sweepInterval, func() {
			if err := s.withRegistry(func(r *snapshot.Registry) error { return r.Sync(ctx) }); err != nil && ctx.Err() == nil {
				s.log.Warn("could not share snapshots", "error", err)
			}
		})
	}
	if s.metrics != nil {
		// A port that is taken is no reason to run no tasks.
		go every(ctx, 5*time.Second, func() {
			if err := s.serveMetrics(ctx); ctx.Err() == nil {
				s.log.Warn("could not serve metrics", "error", err)
			}
		})
	}
	s.Records.Run(ctx)
}

// sweep removes the sandboxes of allocations that Nomad has collected, and those of
// their records that are not to be kept. A driver is never told that recovery is
// over, so the allocation's directory is the only safe sign that nobody will ask for them.
func (s *Service) sweep(ctx context.Context) error {
	var errs []error
	for _, box := range s.sandboxes() {
		if _, err := os.Stat(box.Labels()[LabelAllocDir]); errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, box.Destroy(ctx))
		}
	}
	_, trialsErr := s.Host.Sweep(ctx) // those that died with their node
	recordsErr := s.Records.Sweep(time.Now())
	draftsErr := atomicfile.Sweep(filepath.Join(s.Host.StateDir, policyBackup))
	return errors.Join(append(errs, trialsErr, recordsErr, draftsErr)...)
}

// every calls f now and at each interval, until ctx ends.
func every(ctx context.Context, interval time.Duration, f func()) {
	for tick := time.Tick(interval); ctx.Err() == nil; {
		f()
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}
