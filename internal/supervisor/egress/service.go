package egress

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/approval"
	"github.com/paddock-sandbox/paddock/internal/supervisor/ledger"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/rawio"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

const (
	// saveTimeout is how long the gateway has to hand that over.
	saveTimeout = 30 * time.Second
	// resetTimeout is how long it has to reset its connections, before a quarantine freezes it.
	resetTimeout = 2 * time.Second
	// settleTimeout is how long the ledger has to take what the last requests used.
	settleTimeout = 30 * time.Second
)

// A ServiceConfig describes a sandbox's egress. Its functions are called concurrently.
type ServiceConfig struct {
	sandbox.Manifest
	// Dir is the sandbox's directory.
	Dir string
	// Gateway is the gateway's cgroup.
	Gateway cgroup.Group
	// Sandbox holds that, and the limit on memory.
	Sandbox cgroup.Group

	// LogEvent adds an event to the audit log.
	LogEvent func(record.Event)
	// Notify gives the task's owner a line of text.
	Notify func(string)
	// ShowDenials gives the workload the list of its latest denials.
	ShowDenials func(list string)
	// Active is called for each event of the network.
	Active func()
	// VaultDown is called, at most once, if the start has to wait for Vault.
	VaultDown func(error)
	// GatewayExited must end the sandbox. It returns the error that explains the exit.
	GatewayExited func(reason string) error
	// Trip is told that the gateway, or else the machine, tried to get past the firewall.
	Trip func(byGateway bool, offence string)
	// Failed must end the sandbox, whose firewall is no longer watched.
	Failed func(error)
}

// A Service is all of one sandbox's egress: its network, firewall, gateway and credentials.
// It outlasts the sandbox's machines. Every method but Start and Close is safe for concurrent
// use, and those that end it may be called even if Start failed or was never called.
type Service struct {
	// Approvals holds the requests that wait for a decision.
	Approvals approval.Queue
	// Headers are those that the sandbox's owner adds to its requests.
	Headers HeaderRules

	// HostRequests holds the workload's requests for hosts.
	HostRequests *HostRequests

	access   *liveAccess
	traffic  *Traffic
	freezing sync.Mutex // orders the changes to the gateway's freezer
	// withholding orders the calls to the broker's Withhold, and guards opened, which is the broker once Start has it.
	withholding sync.Mutex
	opened      *vault.Broker

	// These are set by Start.
	config       ServiceConfig
	reporter     *reporter
	outside      *os.File
	gatewayState *GatewayState
	keySalt      string // of the key of the gateway's CA, if the cluster's key gives that
	handler      *gatewayHandler
	broker       *vault.Broker
	budgets      *budgets
	firewall     *firewall
	gateway      *jail.Process
	serveOnce    func() ([]byte, error)
}

// NewService returns a service that has not started.
func NewService(config sandbox.Config) *Service {
	s := &Service{traffic: NewTraffic(), access: newLiveAccess(plan.Access{Plan: config.Plan, Permission: config.Permission})}
	s.HostRequests = newHostRequests(s.access, config.MayAskForHosts(), func(e record.Event) { s.reporter.logEvent(e) })
	return s
}

// Access returns what the sandbox may reach now.
func (s *Service) Access() plan.Access { return s.access.get() }

// ChangeAccess applies a change at once to all that is judged from now on, and has the open
// connections that it rules out reset. Change must replace any slice that it changes.
func (s *Service) ChangeAccess(change func(*plan.Access)) { s.access.update(change) }

// MatchGatewayToQuarantine freezes the gateway of a quarantined sandbox, or else thaws it. One that the
// workload has subverted would not reset its connections, and could go on using them.
func (s *Service) MatchGatewayToQuarantine() error {
	s.freezing.Lock()
	defer s.freezing.Unlock()
	if !s.Access().Quarantined {
		return s.config.Gateway.Thaw()
	}
	for deadline := time.Now().Add(resetTimeout); s.HasConnections() && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	return s.config.Gateway.StartFreeze()
}

// WithholdSecrets revokes what Vault has issued for the credentials that the sandbox has lost, and
// serves the others again. Call it after ChangeAccess, which alone keeps a secret from being sent.
func (s *Service) WithholdSecrets() error {
	s.withholding.Lock()
	defer s.withholding.Unlock()
	if s.opened == nil {
		return nil // Start calls this again
	}
	ctx, cancel := context.WithTimeout(context.Background(), sandbox.RevokeTimeout)
	defer cancel()
	return s.opened.Withhold(ctx, s.Access().Withheld())
}

// Start connects a sandbox's network to the world, until serving ends. It leaves it to
// [Service.EnsureServing] to answer the gateway, and to wait for it while ctx lasts.
func (s *Service) Start(ctx, serving context.Context, p *Prepared, c ServiceConfig) error {
	s.config, s.outside, s.firewall, s.gateway = c, p.outside, p.firewall, p.gateway
	s.reporter = &reporter{config: c, hint: s.HostRequests.hint}
	upstreamCA, err := c.Host.ReadUpstreamCA()
	if err != nil {
		return err
	}
	s.gatewayState, err = s.loadGateway()
	if err != nil {
		return err
	}
	forbidden := append(vaultAddresses(ctx, c.Vault.Address), c.Forbidden...)
	c.Vault.Journal = sandbox.Dir(c.Dir).VaultJournalPath()
	c.Vault.Outbound, c.Vault.PendingDir = c.Host.Outbound(), c.Host.PendingRefreshesDir()
	s.broker, err = vault.Open(ctx, c.Vault, c.Plan.VaultRole, c.Plan.Credentials, s.logTokenEvent, c.VaultDown)
	if err != nil {
		return err
	}
	s.budgets = newBudgets(c.Plan, c.Payer, ledger.InDir(c.Host.LedgerDir()), s.broker.UpdateLedger)
	if err := s.budgets.open(ctx, c.Host, c.Config); err != nil {
		return err
	}
	go s.budgets.keepUp(serving)
	s.withholding.Lock()
	s.opened = s.broker
	s.withholding.Unlock()
	if err := s.WithholdSecrets(); err != nil {
		return err
	}
	s.firewall.watch(c, s.reporter.logEvent)

	handler, err := newGatewayHandler(handlerConfig{
		Plan: c.PlanLeft(), Access: s.access, HostRequests: s.HostRequests, UpstreamCA: upstreamCA, Proxy: c.Host.UpstreamProxy, NoProxy: c.Host.NoProxy, Forbidden: forbidden, Network: s.outside,
		Grow:   func(extra plan.Size) error { return c.Sandbox.RaiseMemory(int64(c.Plan.Limits.Memory + extra)) },
		Permit: s.firewall.permit, Secret: s.secret, Reject: s.broker.Reject, Budgets: s.budgets, Approvals: &s.Approvals, Task: s.reporter.taskName(),
		LogEvent: s.reporter.logEvent, Traffic: s.traffic, GatewayState: s.gatewayState, Headers: &s.Headers, CancelKeys: sandbox.Dir(c.Dir).CancelKeysDir(),
	})
	if err != nil {
		return fmt.Errorf("start the gateway: %w", err)
	}
	s.handler = handler
	go func() { _ = c.GatewayExited(s.gateway.ExitReason()) }()
	s.serveOnce = sync.OnceValues(func() ([]byte, error) {
		defer context.AfterFunc(ctx, s.gateway.Kill)()
		ca, err := handler.serve(serving, rawio.New(p.conn))
		if errors.Is(err, errGatewayEnded) {
			return nil, c.GatewayExited(s.gateway.ExitReason())
		}
		if err != nil {
			return nil, fmt.Errorf("start the gateway: %w", err)
		}
		return slices.Concat(ca, upstreamCA), nil
	})
	return nil
}

// EnsureServing starts to answer the gateway, unless an earlier call has, and waits until the
// gateway is ready. It returns the PEM certificates that the workload must trust.
func (s *Service) EnsureServing() (authorities []byte, err error) { return s.serveOnce() }

// Outside returns the network namespace that the gateway dials from, or nil for the caller's.
func (s *Service) Outside() *os.File { return s.outside }

// HasConnections reports whether the workload has any connection open.
func (s *Service) HasConnections() bool { return s.traffic.count() > 0 }

// ForgetDenials empties the workload's list of denials, for a new machine.
func (s *Service) ForgetDenials() { s.reporter.forgetDenials() }

// Flush logs the connections that are still open, and waits no longer than timeout for
// the gateway to report them. Call it once, before the gateway is killed.
func (s *Service) Flush(timeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if n := s.traffic.Flush(ctx); n > 0 {
		s.config.LogEvent(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeClose, Count: uint64(n), Reason: "the gateway did not report how its last connections ended"})
	}
}

// CutOff kills the gateway, so that nothing more leaves the sandbox.
func (s *Service) CutOff() {
	if s.gateway != nil {
		s.gateway.Kill()
	}
}

// Close removes the firewall, settles the budgets and revokes the Vault token. The sandbox's processes must be dead.
func (s *Service) Close() error {
	if s.firewall != nil {
		s.firewall.close()
	}
	if s.broker == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), settleTimeout)
	defer cancel()
	settleErr := s.budgets.end(ctx) // while the token lasts
	return errors.Join(settleErr, s.closeBroker())
}
