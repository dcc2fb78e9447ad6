package audit

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"path"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// absolute joins a name's text to its place. A ".." stays if it follows a component
// of the text, which could be a symbolic link.
func absolute(name ebpf.Name) string {
	if name.Place == "" {
		return text(name.Text)
	}
	joined, exact := name.Place, true
	var rest []string
	for component := range strings.SplitSeq(name.Text, "/") {
		switch {
		case component == "" || component == ".":
		case component == ".." && exact:
			joined = path.Dir(joined)
		default:
			rest, exact = append(rest, component), false
		}
	}
	if len(rest) > 0 {
		joined = strings.TrimSuffix(joined, "/") + "/" + strings.Join(rest, "/")
	}
	return text(joined)
}

// describeAddress reads a struct sockaddr. Of a family other than IP and Unix it
// records only the number.
func describeAddress(e *record.Event, sockaddr string) {
	b := []byte(sockaddr)
	if len(b) < 2 {
		return
	}
	switch family := binary.LittleEndian.Uint16(b); {
	case family == unix.AF_INET && len(b) >= 8:
		e.Host, e.Port = netip.AddrFrom4([4]byte(b[4:])).String(), binary.BigEndian.Uint16(b[2:])
	case family == unix.AF_INET6 && len(b) >= 24:
		e.Host, e.Port = netip.AddrFrom16([16]byte(b[8:])).Unmap().String(), binary.BigEndian.Uint16(b[2:])
	case family == unix.AF_UNIX && len(b) > 2 && b[2] == 0:
		e.Path = "@" + text(strings.TrimRight(sockaddr[3:], "\x00"))
	case family == unix.AF_UNIX:
		e.Path = text(unix.ByteSliceToString(b[2:]))
	default:
		e.Args = []int64{int64(family)}
	}
}

// text makes arbitrary bytes fit for JSON, which would replace every byte that is
// not UTF-8 with the same character.
func text(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if r == utf8.RuneError && size == 1 {
			fmt.Fprintf(&b, `\x%02x`, s[0])
		} else {
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}
