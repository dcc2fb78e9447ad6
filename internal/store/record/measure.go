package record

import (
	"fmt"
	"net"
	"strconv"
	"time"
)

// Endpoint returns the host and port of an event.
func (e Event) Endpoint() string { return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port))) }

// measurement summarises a lookup, the end of a connection or a sample.
func (e Event) measurement() string {
	switch u := e.Usage; {
	case e.Type == TypeDNS:
		return e.Query + " " + e.Host
	case e.Type == TypeClose:
		return fmt.Sprintf("%s, sent %s and received %s in %s", e.Endpoint(), FormatBytes(e.Sent), FormatBytes(e.Received), FormatDuration(e.Duration))
	case u != nil:
		return fmt.Sprintf("CPU %s, memory %s, output %s", FormatDuration(u.CPU), FormatBytes(u.Memory), FormatBytes(u.Output))
	}
	return ""
}

// FormatBytes rounds a measured size for people.
func FormatBytes[N int64 | uint64 | float64](n N) string {
	size, unit := float64(n), 0
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for ; size >= 1024 && unit < len(units)-1; unit++ {
		size /= 1024
	}
	if size < 100 {
		return fmt.Sprintf("%.3g %s", size, units[unit])
	}
	return fmt.Sprintf("%.0f %s", size, units[unit])
}

// FormatDuration rounds a measured time for people.
func FormatDuration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		return d.Round(time.Second).String()
	case d >= time.Second:
		return d.Round(10 * time.Millisecond).String()
	}
	return d.Round(time.Millisecond).String()
}

// IsAlarming reports whether a reviewer should not miss the event.
func (e Event) IsAlarming() bool {
	return e.Verdict == Deny || e.Type == TypeLimit || e.Type == TypeLost || e.Type == TypeTripwire
}
