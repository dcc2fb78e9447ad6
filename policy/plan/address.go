package plan

import (
	"fmt"
	"net/netip"
	"slices"
)

var (
	nat64         = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour     = netip.MustParsePrefix("2002::/16")
	globalUnicast = netip.MustParsePrefix("2000::/3")

	// The ranges set aside for documentation are absent: nothing routes them,
	// so they can stand in for the internet on a test network.
	specialRanges = []struct {
		prefix netip.Prefix
		kind   string
	}{
		{netip.MustParsePrefix("0.0.0.0/8"), "an unspecified address"},
		{netip.MustParsePrefix("100.64.0.0/10"), "a private (carrier-grade NAT) address"},
		{netip.MustParsePrefix("168.63.129.16/32"), "a cloud platform address"}, // Azure's host endpoint
		{netip.MustParsePrefix("192.0.0.0/24"), "a reserved address"},
		{netip.MustParsePrefix("192.88.99.0/24"), "a 6to4 relay address"},
		{netip.MustParsePrefix("198.18.0.0/15"), "a reserved address"},
		{netip.MustParsePrefix("240.0.0.0/4"), "a reserved address"},
		{netip.MustParsePrefix("2001::/23"), "a reserved address"}, // Teredo among others
		{sixToFour, "a 6to4 address"},
	}
)

// Address judges an address before it is dialled: one that host resolved to, or
// host itself if that is a literal. Own says that the address is this machine's.
// It adds to [Egress.Connect] and does not replace it.
func (e Egress) Address(host Host, addr netip.Addr, own bool) Verdict {
	if !addr.IsValid() {
		return Verdict{Code: DenyInvalidTarget, Reason: fmt.Sprintf("%s has no valid address", host), Fix: "check the name's DNS records"}
	}
	addr = addr.Unmap().WithZone("")
	subject := addr.String()
	if subject != string(host) {
		subject = fmt.Sprintf("%s resolves to %s, which", host, addr)
	}
	inner := embeddedIPv4(addr)
	for _, layer := range e.layers() {
		for _, d := range layer.Deny {
			if d.prefix.Contains(addr) || d.prefix.Contains(inner) {
				return layer.denied(subject, d)
			}
		}
	}
	kind := SpecialKind(addr)
	if own && kind == "" {
		kind = "an address of the host itself"
	}
	if kind == "" {
		return Verdict{Allow: true, Reason: subject + " is a public address"}
	}
	if i := slices.IndexFunc(e.Private, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
		return Verdict{Allow: true, Reason: fmt.Sprintf("%s is in the permitted private range %s", subject, e.Private[i])}
	}
	return Verdict{
		Code:   DenyPrivateAddress,
		Reason: fmt.Sprintf("%s is %s, and no private range permits it", subject, kind),
		Fix:    e.privateFix(netip.PrefixFrom(addr, addr.BitLen())),
	}
}

func (e Egress) privateFix(p netip.Prefix) string {
	switch {
	case e.Operator:
		return fmt.Sprintf("pass --allow-private %s", p)
	case e.Profile == nil:
		return fmt.Sprintf("the operator must give this node a policy whose profile has egress { private = [%q] }", p)
	case e.Observe:
		return fmt.Sprintf("observe mode reaches public addresses only: leave it, and have profile %q list egress { private = [%q] }", e.Profile.Name, p)
	}
	return fmt.Sprintf("the operator must add egress { private = [%q] } to profile %q", p, e.Profile.Name)
}

// SpecialKind says why an address is not on the public internet, or returns "".
func SpecialKind(addr netip.Addr) string {
	switch {
	case addr.IsLoopback():
		return "a loopback address"
	case addr.IsLinkLocalUnicast():
		return "a link-local address"
	case addr.IsPrivate():
		return "a private address"
	case addr.IsMulticast():
		return "a multicast address"
	case nat64.Contains(addr):
		// On an IPv6-only network this is how every IPv4 host looks.
		inner := embeddedIPv4(addr)
		if kind := SpecialKind(inner); kind != "" {
			return "the NAT64 form of " + kind
		}
		return ""
	case addr.Is6() && !globalUnicast.Contains(addr):
		return "a reserved address"
	}
	for _, r := range specialRanges {
		if r.prefix.Contains(addr) {
			return r.kind
		}
	}
	return ""
}

// embeddedIPv4 returns where a translator would send traffic for addr, or else
// the zero address, which is in no range.
func embeddedIPv4(addr netip.Addr) netip.Addr {
	b := addr.As16()
	switch {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:6]))
	}
	return netip.Addr{}
}
