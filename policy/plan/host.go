package plan

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// A Host is a DNS name or an IP address in its one canonical spelling: lower
// case, ASCII, no final dot and no brackets. Equal hosts compare equal, and are
// safe to print. Make one with [ParseHost].
type Host string

const (
	maxHostLength  = 253
	maxLabelLength = 63
)

var (
	// Real names have underscores and hyphens where a registrar would refuse
	// them, so the characters are checked by labelSyntax instead.
	idnaProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))
	labelSyntax = lazy.Regexp(`^[a-z0-9_][a-z0-9_-]*$`)
	// C resolvers read 127.1, 0x7f000001 and 2130706433 as addresses.
	numericLabel = lazy.Regexp(`^([0-9]+|0x[0-9a-f]*)$`)
)

// ParseHost normalises a name or an IP address, given without a port.
func ParseHost(s string) (Host, error) {
	host, err := parseHost(s)
	if err != nil {
		return "", fmt.Errorf("%s is not a host: %w", message.Quote(s), err)
	}
	return host, nil
}

func parseHost(s string) (Host, error) {
	if len(s) > 4*maxHostLength {
		return "", fmt.Errorf("it is longer than %d characters", maxHostLength)
	}
	literal := s
	if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
		literal = s[1 : len(s)-1]
	}
	if addr, err := netip.ParseAddr(literal); err == nil {
		if addr.Zone() != "" {
			return "", errors.New("an address cannot have a zone")
		}
		return Host(addr.Unmap().String()), nil
	}
	if !utf8.ValidString(s) {
		return "", errors.New("it is not valid UTF-8")
	}
	name, err := idnaProfile.ToASCII(s)
	if err != nil {
		return "", errors.New("it is not a valid international domain name")
	}
	name = strings.TrimSuffix(name, ".")
	if _, err := netip.ParseAddr(name); err == nil && !strings.Contains(name, ":") {
		return Host(name), nil
	}
	return Host(name), checkName(name)
}

func checkName(name string) error {
	if name == "" {
		return errors.New("it is empty")
	}
	if len(name) > maxHostLength {
		return fmt.Errorf("it is longer than %d characters", maxHostLength)
	}
	labels := strings.Split(name, ".")
	for _, label := range labels {
		switch {
		case label == "":
			return errors.New("it has a stray dot")
		case len(label) > maxLabelLength:
			return fmt.Errorf("one part is longer than %d characters", maxLabelLength)
		case !labelSyntax.MatchString(label):
			return errors.New("each part has only letters, digits, - and _, and does not start with -")
		}
	}
	if numericLabel.MatchString(labels[len(labels)-1]) {
		return errors.New("a name cannot end in a number, and an IPv4 address is four numbers up to 255 with no leading zeros")
	}
	return nil
}

// Addr returns the address of a host that is an IP literal.
func (h Host) Addr() (netip.Addr, bool) {
	addr, err := netip.ParseAddr(string(h))
	return addr, err == nil
}

// An Endpoint is one port of one host.
type Endpoint struct {
	Host Host
	Port uint16
}

func (e Endpoint) String() string {
	return net.JoinHostPort(string(e.Host), strconv.Itoa(int(e.Port)))
}

// Valid guards against a Host that was converted or decoded instead of parsed.
func (e Endpoint) Valid() bool {
	host, err := parseHost(string(e.Host))
	return err == nil && host == e.Host && e.Port != 0
}

// Entry is the usual way to write the endpoint in an allow list.
func (e Endpoint) Entry() string {
	if e.Port == 80 || e.Port == 443 {
		return string(e.Host)
	}
	return e.String()
}
