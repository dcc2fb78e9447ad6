package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxAddrs is how many of a name's addresses are tried.
	maxAddrs = 8
	// proxiedLookupTimeout is short, since a host behind a proxy often has no
	// name server that knows the outside.
	proxiedLookupTimeout = 2 * time.Second
)

// route finds the addresses by which an allowed target may be reached.
func (h *gatewayHandler) route(ctx context.Context, target gateway.Target) (gateway.Route, error) {
	if h.proxy.serves(target) {
		return h.routeByProxy(ctx, target)
	}
	addrs, err := h.resolve(ctx, target.Host)
	if err != nil {
		return gateway.Route{}, err
	}
	own, err := h.ownAddrs()
	if err != nil {
		return gateway.Route{}, err
	}
	allowed := slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return h.checkAddress(target, addr, own) != nil })
	if len(allowed) == 0 {
		return gateway.Route{}, h.checkAddress(target, addrs[0], own)
	}
	return gateway.Route{Addrs: dialOrder(allowed, target.Port)}, nil
}

// routeByProxy leaves the choice of address to the proxy, so every address that the
// host finds must pass. A name that only the proxy can resolve is the proxy's to check.
func (h *gatewayHandler) routeByProxy(ctx context.Context, target gateway.Target) (gateway.Route, error) {
	own, err := h.ownAddrs()
	if err != nil {
		return gateway.Route{}, err
	}
	lookupCtx, cancel := context.WithTimeout(ctx, proxiedLookupTimeout)
	defer cancel()
	known, _ := h.resolve(lookupCtx, target.Host)
	for _, addr := range known {
		if err := h.checkAddress(target, addr, own); err != nil {
			return gateway.Route{}, err
		}
	}
	addrs, err := h.resolve(ctx, h.proxy.host)
	if err != nil {
		return gateway.Route{}, fmt.Errorf("the operator's proxy: %w", err)
	}
	return gateway.Route{Addrs: dialOrder(addrs, h.proxy.port), Proxy: &gateway.Proxy{Authorization: h.proxy.authorization}}, nil
}

// resolve returns the addresses of host, of which there is at least one.
func (h *gatewayHandler) resolve(ctx context.Context, host plan.Host) ([]netip.Addr, error) {
	if addr, ok := host.Addr(); ok {
		return []netip.Addr{addr}, nil
	}
	// The final dot keeps search domains from turning an allowed name into another.
	// A single label means nothing without them.
	name := string(host)
	if strings.Contains(name, ".") {
		name += "."
	}
	addrs, err := h.resolver.LookupNetIP(ctx, "ip", name)
	if len(addrs) == 0 {
		// The error itself would tell the workload of the host's name servers.
		if dnsErr, ok := errors.AsType[*net.DNSError](err); ok && dnsErr.IsNotFound {
			return nil, fmt.Errorf("the host's resolver has no address for %s", host)
		}
		return nil, fmt.Errorf("the host's resolver failed to look up %s", host)
	}
	for i, addr := range addrs {
		addrs[i] = canonical(addr)
	}
	return addrs, nil
}

// canonical removes an address's IPv4 mapping and its zone.
func canonical(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// checkAddress returns a denial unless target may be dialled at addr.
func (h *gatewayHandler) checkAddress(target gateway.Target, addr netip.Addr, own []netip.Addr) error {
	// Linux connects the unspecified address to loopback. And a service that is
	// known by one local address may well listen on all.
	isLocal := func(a netip.Addr) bool {
		return !a.IsValid() || a.IsUnspecified() || a.IsLoopback() || slices.Contains(own, a)
	}
	// A cluster's other agents, whose addresses nobody tells us, use the same ports.
	nonPublic := !plan.Egress{}.Address(target.Host, addr, false).Allow
	for _, f := range h.Forbidden {
		forbidden := canonical(f.Addr())
		if f.Port() == target.Port && (forbidden == addr || isLocal(forbidden) && isLocal(addr) || forbidden.IsUnspecified() && nonPublic) {
			return denyf(plan.DenyClusterAddress, "%s belongs to Vault or Nomad; no policy can let a sandbox reach those", netip.AddrPortFrom(addr, target.Port))
		}
	}
	return enforce(h.Access.get().Address(target.Host, addr, slices.Contains(own, addr)))
}

// ownAddrs lists the host's addresses. They may change at any time.
func (h *gatewayHandler) ownAddrs() (own []netip.Addr, err error) {
	collect := func() error {
		addrs, err := net.InterfaceAddrs()
		for _, addr := range addrs {
			if network, ok := addr.(*net.IPNet); ok {
				ip, _ := netip.AddrFromSlice(network.IP)
				own = append(own, canonical(ip))
			}
		}
		return err
	}
	err = collect()
	if err == nil && h.Network != nil {
		err = thread.InNetwork(h.Network, collect)
	}
	if err != nil {
		return nil, fmt.Errorf("list the host's own addresses: %w", err)
	}
	return own, nil
}

// dialOrder alternates address families, starting with the resolver's first,
// so that a broken one costs a single attempt (RFC 8305, section 4).
func dialOrder(addrs []netip.Addr, port uint16) []netip.AddrPort {
	var first, second, order []netip.AddrPort
	for _, addr := range addrs {
		if addr.Is4() == addrs[0].Is4() {
			first = append(first, netip.AddrPortFrom(addr, port))
		} else {
			second = append(second, netip.AddrPortFrom(addr, port))
		}
	}
	for len(order) < min(len(addrs), maxAddrs) {
		if len(first) > 0 {
			order, first = append(order, first[0]), first[1:]
		}
		first, second = second, first
	}
	return order
}
