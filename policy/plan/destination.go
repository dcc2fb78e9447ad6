package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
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
	schemePorts = map[string]string{"http": "80", "https": "443", "ws": "80", "wss": "443", "ssh": "22", "postgres": "5432", "postgresql": "5432"}
)

func (r portRange) contains(port uint16) bool { return r.first <= port && port <= r.last }

// ParseDestination reads one entry of an allow or deny list.
func ParseDestination(s string) (Destination, error) {
	entry := strings.TrimSpace(s)
	// What precedes an @ may be a password, so this error does not quote it.
	if at := strings.LastIndex(entry, "@"); at > 0 {
		return Destination{}, fmt.Errorf("an entry cannot have a user or password: remove what comes before %s", message.Quote(entry[at+1:]))
	}
	d, err := parseEntry(entry)
	if err != nil {
		return Destination{}, fmt.Errorf("%s: %w", message.Quote(s), err)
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
	host, ports, hasPorts := SplitPorts(entry)
	if i := strings.IndexAny(entry, "/?#"); i >= 0 && (isURL || !isCIDR(host)) {
		if entry[i:] != "/" {
			return d, fmt.Errorf("an entry cannot have a path: write %s, and restrict paths with a rule block", message.Quote(entry[:i]))
		}
		host, ports, hasPorts = SplitPorts(entry[:i])
	}
	if isURL && !hasPorts {
		ports, hasPorts = schemePorts[strings.ToLower(scheme)]
		if !hasPorts {
			return d, fmt.Errorf("that scheme has no known port: write %s", message.Quote(host+":PORT"))
		}
	}
	d, err = parseHostPattern(host)
	if err != nil || !hasPorts {
		return d, err
	}
	d.ports, err = parsePorts(ports)
	return d, err
}

// SplitPorts separates an entry's ports. An IPv6 address needs brackets to have any.
func SplitPorts(entry string) (host, ports string, ok bool) {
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
		prefix, err := ParsePrefix(strings.Trim(s, "[]"))
		return Destination{prefix: prefix}, err
	}
	name, wildcard := strings.CutPrefix(s, "*.")
	if strings.Contains(name, "*") {
		return Destination{}, errors.New(`a wildcard stands for whole labels at the start, as in "*.example.com"`)
	}
	if strings.HasPrefix(s, ".") {
		return Destination{}, fmt.Errorf("write %s for subdomains", message.Quote("*"+s))
	}
	host, err := parseHost(name)
	if err != nil {
		return Destination{}, err
	}
	if _, isAddr := host.Addr(); isAddr && wildcard {
		return Destination{}, errors.New(`write a range of addresses as a CIDR, such as "10.1.0.0/16"`)
	}
	d := DestinationOf(host)
	d.wildcard = wildcard
	return d, nil
}

// ParsePrefix reads a CIDR range, or one address.
func ParsePrefix(s string) (netip.Prefix, error) {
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
	if !d.HasPorts() {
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
	*d, err = ParseDestination(string(text))
	return err
}

// HasPorts reports whether the entry gives any ports.
func (d Destination) HasPorts() bool { return d.ports != portRange{} }

// WithoutPorts returns the same hosts, as an entry that gives no ports.
func (d Destination) WithoutPorts() Destination {
	d.ports = portRange{}
	return d
}

// Prefix returns the entry's addresses. It is not valid for a name or a wildcard.
func (d Destination) Prefix() netip.Prefix { return d.prefix }

// IsTopLevelWildcard reports whether the entry is * or covers a whole top-level domain.
func (d Destination) IsTopLevelWildcard() bool {
	return d.wildcard && !strings.Contains(string(d.name), ".")
}

// MatchesAnyName reports whether the entry's host is *.
func (d Destination) MatchesAnyName() bool { return d.wildcard && d.name == "" }

// allowedPorts are the ports that d opens in an allow list.
func (d Destination) allowedPorts() []portRange {
	if d.HasPorts() {
		return []portRange{d.ports}
	}
	return webPorts
}

// WithDefaultHTTPSPort narrows an entry with no port to 443.
func (d Destination) WithDefaultHTTPSPort() Destination { return d.WithDefaultPort(443) }

// WithDefaultPort narrows an entry with no port to this one.
func (d Destination) WithDefaultPort(port uint16) Destination {
	if !d.HasPorts() {
		d.ports = portRange{port, port}
	}
	return d
}

// DestinationOf returns the destination that is this host and no other.
func DestinationOf(host Host) Destination {
	if addr, ok := host.Addr(); ok {
		return Destination{prefix: netip.PrefixFrom(addr, addr.BitLen())}
	}
	return Destination{name: host}
}

// Endpoint returns what d stands for, if that is one port of one host.
func (d Destination) Endpoint() (_ Endpoint, single bool) {
	host := d.name
	if d.prefix.IsSingleIP() {
		host = Host(d.prefix.Addr().String())
	}
	return Endpoint{host, d.ports.first}, host != "" && !d.wildcard && d.HasPorts() && d.ports.first == d.ports.last
}

// Includes reports whether every host of other is a host of d, whatever the ports.
func (d Destination) Includes(other Destination) bool {
	switch {
	case d.prefix.IsValid() || other.prefix.IsValid():
		return d.prefix.Overlaps(other.prefix) && d.prefix.Bits() <= other.prefix.Bits()
	case d.MatchesAnyName():
		return true
	case d.wildcard:
		return strings.HasSuffix(string(other.name), "."+string(d.name)) || other.wildcard && other.name == d.name
	}
	return !other.wildcard && other.name == d.name
}

// opens reports whether d, in an allow list, opens this port of target.
func (d Destination) opens(target Destination, port uint16) bool {
	return d.Includes(target) && slices.ContainsFunc(d.allowedPorts(), func(r portRange) bool { return r.contains(port) })
}

// restricts reports whether d, as a denial or a rule, applies to this port of
// target. A restriction reads as widely as it can: no port means every port,
// and * takes in addresses as well as names.
func (d Destination) restricts(target Destination, port uint16) bool {
	return (d.MatchesAnyName() || d.Includes(target)) && (!d.HasPorts() || d.ports.contains(port))
}

// Matches reports whether d, read as a restriction is, applies to a port of a host. Port zero
// stands for one that is not known.
func (d Destination) Matches(host Host, port uint16) bool {
	return host != "" && d.restricts(DestinationOf(host), cmp.Or(port, d.ports.first))
}

// Overlaps reports whether d and other, in allow lists, open a port in common.
func (d Destination) Overlaps(other Destination) bool {
	if !d.Includes(other) && !other.Includes(d) {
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

// Within reports whether an allow list opens everything that d would. The ports
// may come from several entries.
func (d Destination) Within(list []Destination) bool {
	var open []portRange
	for _, entry := range list {
		if entry.Includes(d) {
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

// FullyDeniedBy reports whether a deny entry leaves nothing of what d would open.
func (d Destination) FullyDeniedBy(deny Destination) bool {
	return !slices.ContainsFunc(d.allowedPorts(), func(r portRange) bool {
		return !deny.restricts(d, r.first) || !deny.restricts(d, r.last)
	})
}

// CoveredBy reports whether one of the entries applies to all of d. All are read as
// restrictions are, so no port means every port.
func (d Destination) CoveredBy(entries []Destination) bool {
	ports := cmp.Or(d.ports, allPorts)
	return slices.ContainsFunc(entries, func(entry Destination) bool {
		return entry.restricts(d, ports.first) && entry.restricts(d, ports.last)
	})
}
