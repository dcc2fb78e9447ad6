package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/embedded"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// startEgress connects the sandbox's network to the world. Its result waits until the
// gateway is ready, and returns the certificate authorities that the workload must trust.
func (s *supervisor) startEgress(ctx, services context.Context, net *network.Network, id int) (func() ([]byte, error), error) {
	config := egress.Config{
		Plan: s.Plan, Proxy: s.Host.UpstreamProxy, NoProxy: s.Host.NoProxy,
		Forbidden: append(s.vaultAddresses(ctx), s.Forbidden...), Record: s.recordTraffic, Traffic: s.ledger,
		Approvals: &s.desk, Task: s.taskName(),
	}
	var err error
	if s.estate, err = s.openEstate(); err != nil {
		return nil, err
	}
	config.GatewayState = s.estate
	if config.UpstreamCA, err = s.Host.ReadUpstreamCA(); err != nil {
		return nil, err
	}
	if s.Network != "" {
		if config.Network, err = os.Open(s.Network); err != nil {
			return nil, fmt.Errorf("network namespace: %w", err)
		}
	}
	if config.Secret, err = s.openBroker(ctx); err != nil {
		return nil, err
	}
	if config.Permit, err = s.startFirewall(); err != nil {
		return nil, err
	}
	net.Attend = s.attend
	for _, port := range s.Ports {
		if err := net.Publish(services, config.Network, port.Host, port.Guest); err != nil {
			return nil, fmt.Errorf("port %s: %w", port.Label, err)
		}
	}

	if err := config.Check(); err != nil {
		return nil, fmt.Errorf("start the gateway: %w", err)
	}
	channel, err := s.startGateway(net, config.Network, id)
	if err != nil {
		return nil, err
	}
	return sync.OnceValues(func() ([]byte, error) {
		defer context.AfterFunc(ctx, s.gateway.Kill)()
		ca, err := egress.Serve(services, channel, config)
		if errors.Is(err, egress.ErrGatewayEnded) {
			return nil, s.death("gateway", s.gateway.ExitReason()) // which says why
		} else if err != nil {
			return nil, fmt.Errorf("start the gateway: %w", err)
		}
		return slices.Concat(ca, config.UpstreamCA), nil
	}), nil
}

// startGateway starts a gateway that serves net and dials from the network
// namespace outside, or from ours if that is nil. It returns the channel to it.
func (s *supervisor) startGateway(net *network.Network, outside *os.File, id int) (*os.File, error) {
	defer net.TCP.Close()
	defer net.DNS.Close()
	program, err := embedded.Gateway.Install(s.Host.Tools().CacheDir)
	if err != nil {
		return nil, err
	}
	ours, theirs, err := unixsock.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()

	s.gateway, err = jail.Jail{
		Dir: filepath.Join(string(s.dir), "gateway"), Group: s.groups.gateway, ID: id,
		EnterNetwork: func() error {
			if outside == nil {
				return nil
			}
			return unix.Setns(int(outside.Fd()), unix.CLONE_NEWNET)
		},
		Program: program,
		Env:     []string{"GOMAXPROCS=2", "GOGC=400", "GOMEMLIMIT=16MiB"},
		Files:   []*os.File{theirs, net.TCP, net.DNS},
	}.Start()
	if err != nil {
		_ = ours.Close()
		return nil, err
	}
	go func() { s.end(s.death("gateway", s.gateway.ExitReason())) }()
	return ours, nil
}

// startFirewall has the kernel refuse whatever the gateway or the machine would
// dial, and returns the means to make exceptions for the gateway.
func (s *supervisor) startFirewall() (permit func(netip.AddrPort) (func(), error), err error) {
	gateway, err := s.groups.gateway.ID()
	if err != nil {
		return nil, err
	}
	firewall, err := ebpf.NewFirewall()
	if err != nil {
		return nil, err
	}
	var lately vetted
	s.follow(firewall, func() error {
		return firewall.Watch(func(d ebpf.Denial) {
			byGateway := d.Cgroup == gateway
			if !byGateway || !lately.excuses(d) {
				s.trip(byGateway, "tried to use the network without a permit")
			}
			s.recordTraffic(kernelDenial(d, byGateway))
		}, func(n uint64) {
			s.log.Add(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeNet, Count: n, Reason: "the kernel refused connections faster than they could be recorded"})
		})
	})

	for _, group := range []cgroup.Group{s.groups.gateway, s.groups.machine} {
		dir, err := group.Open()
		if err == nil {
			err = errors.Join(firewall.Guard(dir), dir.Close())
		}
		if err != nil {
			return nil, err
		}
	}
	return func(to netip.AddrPort) (func(), error) {
		lately.add(to)
		return firewall.Permit(gateway, to)
	}, nil
}

func kernelDenial(d ebpf.Denial, byGateway bool) record.Event {
	who := "the VMM or agent, which may dial nothing"
	if byGateway {
		who = "the gateway, which may dial only what the supervisor has vetted"
	}
	e := record.Event{
		Type: record.TypeNet, Source: record.Host, Verdict: record.Deny, Code: plan.DenyFirewall,
		Reason: fmt.Sprintf("the kernel refused IP protocol %d to %s", d.Protocol, who),
	}
	if d.To.IsValid() {
		e.Host, e.Port = d.To.Addr().String(), d.To.Port()
	}
	return e
}
