package egress

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// A PrepareConfig describes the part of a sandbox's egress that does not depend on its task.
type PrepareConfig struct {
	// Dir is where the gateway's jail is assembled.
	Dir string
	// Outside is the path of the network namespace to dial from, or "" for the caller's.
	Outside string
	// GatewayID is the user ID that the gateway runs as.
	GatewayID int
	// Gateway may dial what the supervisor has vetted, and Machine may dial nothing.
	Gateway, Machine cgroup.Group
}

// Prepared is a firewall that permits nothing, and a gateway that has no rules and trusts
// nobody. It waits for those until a [Service] answers it.
type Prepared struct {
	outside  *os.File
	firewall *firewall
	gateway  *jail.Process
	conn     *os.File
}

// Prepare guards the cgroups, and starts the gateway of a network.
func Prepare(net *network.Network, c PrepareConfig) (_ *Prepared, err error) {
	p := new(Prepared)
	if c.Outside != "" {
		p.outside, err = os.Open(c.Outside)
		if err != nil {
			return nil, fmt.Errorf("network namespace: %w", err)
		}
	}
	p.firewall, err = newFirewall(c.Gateway, c.Machine)
	if err != nil {
		return nil, err
	}
	if err := p.startGateway(net, c); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Prepared) startGateway(net *network.Network, c PrepareConfig) error {
	defer net.TCP.Close()
	defer net.DNS.Close()
	defer net.SYNs.Close()
	program, err := embedded.Gateway.Path()
	if err != nil {
		return err
	}
	ours, theirs, err := unixsock.Pair()
	if err != nil {
		return err
	}
	defer theirs.Close()

	p.gateway, err = jail.Jail{
		Dir: filepath.Join(c.Dir, "gateway"), Group: c.Gateway, ID: c.GatewayID,
		EnterNetwork: func() error {
			if p.outside == nil {
				return nil
			}
			return unix.Setns(int(p.outside.Fd()), unix.CLONE_NEWNET)
		},
		Program: program,
		// A second processor costs more in wake-ups than it does in work.
		Env:   []string{"GOMAXPROCS=1", "GOGC=400", "GOMEMLIMIT=16MiB"},
		Files: []*os.File{theirs, net.TCP, net.DNS, net.SYNs},
	}.Start()
	if err != nil {
		_ = ours.Close()
		return err
	}
	p.conn = ours
	return nil
}

// Failed is closed when the gateway has exited.
func (p *Prepared) Failed() <-chan struct{} { return p.gateway.Done() }

// Close removes the firewall, unless a service has. The sandbox's processes must be dead.
func (p *Prepared) Close() { p.firewall.close() }
