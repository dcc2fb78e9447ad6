package policy

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A Destination is one entry of an allow or deny list: a name, a wildcard, an
// address or a CIDR range, with optional ports. Its text form is the entry.
type Destination struct {
	name     Host // with wildcard, the parent domain, or "" for every name
	wildcard bool
	prefix   netip.Prefix // valid instead of name for addresses
	ports    portRange    // zero if the entry gives none
}

type portRange struct{ first, last uint16 }

var (
	allPorts    = portRange{1, math.MaxUint16}
	webPorts    = []portRange{{80, 80}, {443, 443}}
	schemePorts = map[string]string{"http": "80", "https": "443", "ws": "80", "wss": "443", "ssh": "22"}
)

func (r portRange) contains(port uint16) bool { return r.first <= port && port <= r.last }

func parseDestination(s string) (Destination, error) {
	entry := strings.TrimSpace(s)
	// What precedes an @ may be a password, so this error does not quote it.
	if at := strings.LastIndex(entry, "@"); at > 0 {
		return Destination{}, fmt.Errorf("an entry cannot have a user or password: remove what comes before %s", quote(entry[at+1:]))
	}
	d, err := parseEntry(entry)
	if err != nil {
		return Destination{}, fmt.Errorf("%s: %w", quote(s), err)
	}
	return d, nil
}

func parseEntry(entry string) (d Destination, err error) {
	if strings.ContainsFunc(entry, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		return d, errors.New(`an entry is one host, with no space or comma: write "a.example", "b.example:22"`)
	}
	scheme, rest, isURL := strings.Cut(entry, "://")
	if isURL {
		entry = rest
	}
	host, ports, hasPorts := splitPorts(entry)
	if i := strings.IndexAny(entry, "/?#"); i >= 0 && (isURL || !isCIDR(host)) {
		if entry[i:] != "/" {
			return d, fmt.Errorf("an entry cannot have a path: write %s, and restrict paths with a rule block", quote(entry[:i]))
		}
		host, ports, hasPorts = splitPorts(entry[:i])
	}
	if isURL && !hasPorts {
		if ports, hasPorts = schemePorts[strings.ToLower(scheme)]; !hasPorts {
			return d, fmt.Errorf("that scheme has no known port: write %s", quote(host+":PORT"))
		}
	}
	if d, err = parseHostPattern(host); err != nil || !hasPorts {
		return d, err
	}
	d.ports, err = parsePorts(ports)
	return d, err
}

// splitPorts separates an entry's ports. An IPv6 address needs brackets to have any.
func splitPorts(entry string) (host, ports string, ok bool) {
	if inner, ports, ok := strings.Cut(entry, "]:"); ok {
		return inner + "]", ports, true
	}
	if strings.Count(entry, ":") == 1 {
		return strings.Cut(entry, ":")
	}
	return entry, "", false
}

func isCIDR(host string) bool {
	addr, bits, _ := strings.Cut(strings.Trim(host, "[]"), "/")
	_, addrErr := netip.ParseAddr(addr)
	_, bitsErr := strconv.Atoi(bits)
	return addrErr == nil && bitsErr == nil
}

func parseHostPattern(s string) (Destination, error) {
	if s == "*" {
		return Destination{wildcard: true}, nil
	}
	if isCIDR(s) {
		prefix, err := parsePrefix(strings.Trim(s, "[]"))
		return Destination{prefix: prefix}, err
	}
	name, wildcard := strings.CutPrefix(s, "*.")
	if strings.Contains(name, "*") {
		return Destination{}, errors.New(`a wildcard stands for whole labels at the start, as in "*.example.com"`)
	}
	if strings.HasPrefix(s, ".") {
		return Destination{}, fmt.Errorf("write %s for subdomains", quote("*"+s))
	}
	host, err := parseHost(name)
	if err != nil {
		return Destination{}, err
	}
	addr, isAddr := host.Addr()
	switch {
	case isAddr && wildcard:
		return Destination{}, errors.New(`write a range of addresses as a CIDR, such as "10.1.0.0/16"`)
	case isAddr:
		return Destination{prefix: netip.PrefixFrom(addr, addr.BitLen())}, nil
	}
	return Destination{name: host, wildcard: wildcard}, nil
}

// parsePrefix reads a CIDR range, or one address.
func parsePrefix(s string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(s); err == nil && addr.Zone() == "" {
		s = fmt.Sprintf("%s/%d", addr, addr.BitLen())
	}
	p, err := netip.ParsePrefix(s)
	if err != nil {
		return p, errors.New(`write an address or a CIDR range, such as "10.1.0.0/16"`)
	}
	if p != p.Masked() {
		return p, fmt.Errorf("write %q for the range or %q for the one address", p.Masked(), p.Addr())
	}
	if p.Addr().Is4In6() {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	return p, nil
}

func parsePorts(s string) (portRange, error) {
	if s == "*" {
		return allPorts, nil
	}
	from, to, isRange := strings.Cut(s, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(from, 10, 16)
	last, lastErr := strconv.ParseUint(to, 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last {
		return portRange{}, errors.New("a port is a number from 1 to 65535, a rising range such as 8000-8099, or *")
	}
	return portRange{uint16(first), uint16(last)}, nil
}

func (d Destination) String() string {
	host := string(d.name)
	switch {
	case d.prefix.IsSingleIP():
		host = d.prefix.Addr().String()
	case d.prefix.IsValid():
		host = d.prefix.String()
	case d.wildcard:
		host = strings.TrimSuffix("*."+host, ".")
	}
	if !d.hasPorts() {
		return host
	}
	if d.prefix.Addr().Is6() {
		host = "[" + host + "]"
	}
	switch {
	case d.ports == allPorts:
		return host + ":*"
	case d.ports.first == d.ports.last:
		return fmt.Sprintf("%s:%d", host, d.ports.first)
	}
	return fmt.Sprintf("%s:%d-%d", host, d.ports.first, d.ports.last)
}

// MarshalText implements [encoding.TextMarshaler].
func (d Destination) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Destination) UnmarshalText(text []byte) (err error) {
	*d, err = parseDestination(string(text))
	return err
}

func (d Destination) hasPorts() bool  { return d.ports != portRange{} }
func (d Destination) everyName() bool { return d.wildcard && d.name == "" }

// allowedPorts are the ports that d opens in an allow list.
func (d Destination) allowedPorts() []portRange {
	if d.hasPorts() {
		return []portRange{d.ports}
	}
	return webPorts
}

// orHTTPS narrows an entry with no port to 443.
func (d Destination) orHTTPS() Destination {
	if !d.hasPorts() {
		d.ports = portRange{443, 443}
	}
	return d
}

// only returns the destination that is this host and no other.
func only(host Host) Destination {
	if addr, ok := host.Addr(); ok {
		return Destination{prefix: netip.PrefixFrom(addr, addr.BitLen())}
	}
	return Destination{name: host}
}

// includes reports whether every host of other is a host of d, whatever the ports.
func (d Destination) includes(other Destination) bool {
	switch {
	case d.prefix.IsValid() || other.prefix.IsValid():
		return d.prefix.Overlaps(other.prefix) && d.prefix.Bits() <= other.prefix.Bits()
	case d.everyName():
		return true
	case d.wildcard:
		return strings.HasSuffix(string(other.name), "."+string(d.name)) || other.wildcard && other.name == d.name
	}
	return !other.wildcard && other.name == d.name
}

// opens reports whether d, in an allow list, opens this port of target.
func (d Destination) opens(target Destination, port uint16) bool {
	return d.includes(target) && slices.ContainsFunc(d.allowedPorts(), func(r portRange) bool { return r.contains(port) })
}

// restricts reports whether d, as a denial or a rule, applies to this port of
// target. A restriction reads as widely as it can: no port means every port,
// and * takes in addresses as well as names.
func (d Destination) restricts(target Destination, port uint16) bool {
	return (d.everyName() || d.includes(target)) && (!d.hasPorts() || d.ports.contains(port))
}

// overlaps reports whether d and other, in allow lists, open a port in common.
func (d Destination) overlaps(other Destination) bool {
	if !d.includes(other) && !other.includes(d) {
		return false
	}
	for _, a := range d.allowedPorts() {
		for _, b := range other.allowedPorts() {
			if a.first <= b.last && b.first <= a.last {
				return true
			}
		}
	}
	return false
}

// within reports whether an allow list opens everything that d would. The ports
// may come from several entries.
func (d Destination) within(list []Destination) bool {
	var open []portRange
	for _, entry := range list {
		if entry.includes(d) {
			open = append(open, entry.allowedPorts()...)
		}
	}
	slices.SortFunc(open, func(a, b portRange) int { return int(a.first) - int(b.first) })
	for _, want := range d.allowedPorts() {
		next := int(want.first)
		for _, r := range open {
			if int(r.first) <= next {
				next = max(next, int(r.last)+1)
			}
		}
		if next <= int(want.last) {
			return false
		}
	}
	return true
}

// closedBy reports whether a deny entry leaves nothing of what d would open.
func (d Destination) closedBy(deny Destination) bool {
	return !slices.ContainsFunc(d.allowedPorts(), func(r portRange) bool {
		return !deny.restricts(d, r.first) || !deny.restricts(d, r.last)
	})
}
