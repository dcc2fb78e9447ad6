// Package gitpush reads the start of what a client sends to git-receive-pack, and refuses a push
// as a server would. See gitprotocol-pack(5).
package gitpush

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

const (
	// MaxHead bounds the refs and options that start a push: about 500 refs.
	MaxHead = 64 << 10
	// flushPacket ends a list in git's framing, where four hex digits give each length.
	flushPacket = "0000"
)

var errMalformed = errors.New("its list of refs is malformed or too long")

// A Push is all that comes before the pack.
type Push struct {
	Refs, Options []string
	// Head holds the bytes that were read.
	Head []byte

	capabilities []string
}

// Read reads a push up to its pack, and no further. It accepts only what git itself
// sends, since a server might find other refs than we do in anything else.
func Read(r io.Reader) (*Push, error) {
	var head bytes.Buffer
	r = io.TeeReader(io.LimitReader(r, MaxHead), &head)
	lines, err := readList(r)
	if err != nil {
		return nil, err
	}
	p := new(Push)
	for _, line := range lines {
		line, capabilities, _ := strings.Cut(line, "\x00")
		p.capabilities = append(p.capabilities, strings.Fields(capabilities)...)
		switch words := strings.Split(line, " "); {
		case len(words) == 2 && words[0] == "shallow" && isObjectID(words[1]):
		case len(words) == 3 && isObjectID(words[0]) && isObjectID(words[1]) && !strings.ContainsFunc(words[2], func(r rune) bool { return r < ' ' }):
			p.Refs = append(p.Refs, words[2])
		default:
			return nil, errors.New("it is signed, or has a line that is not an update of a ref")
		}
	}
	if p.announces("push-options") {
		p.Options, err = readList(r)
		if err != nil {
			return nil, err
		}
	}
	p.Head = head.Bytes()
	return p, nil
}

// Unreadable returns the refusal of a push that could not be read.
func Unreadable(why error) string {
	return fmt.Sprintf("this push cannot be checked against push_branches, because %v; push fewer refs, unsigned, with git itself", why)
}

// readList returns the lines before a flush packet.
func readList(r io.Reader) (lines []string, err error) {
	for {
		var prefix [4]byte
		if _, err := io.ReadFull(r, prefix[:]); err != nil {
			return nil, errMalformed
		}
		if string(prefix[:]) == flushPacket {
			return lines, nil
		}
		length, err := strconv.ParseUint(string(prefix[:]), 16, 16)
		if err != nil || length <= 4 {
			return nil, errMalformed
		}
		line := make([]byte, length-4)
		if _, err := io.ReadFull(r, line); err != nil {
			return nil, errMalformed
		}
		lines = append(lines, strings.TrimSuffix(string(line), "\n"))
	}
}

func isObjectID(s string) bool {
	return (len(s) == 40 || len(s) == 64) && strings.Trim(s, "0123456789abcdef") == ""
}

// announces reports whether any server might find a capability in the client's list.
func (p *Push) announces(capability string) bool {
	return slices.ContainsFunc(p.capabilities, func(c string) bool { return strings.Contains(c, capability) })
}

// WantsStatus reports whether p is a push whose client reads a status for each ref. It is false for nil.
func (p *Push) WantsStatus() bool { return p != nil && p.announces("report-status") }

// Reject writes the report that refuses each ref.
func (p *Push) Reject(w io.Writer, why string) {
	banded := slices.Contains(p.capabilities, "side-band-64k")
	send := func(data string) {
		if banded {
			data = packet("\x01" + data)
		}
		_, _ = io.WriteString(w, data)
	}
	send(packet("unpack ok\n"))
	for _, ref := range p.Refs {
		send(packet(fmt.Sprintf("ng %.4096s %.4096s\n", ref, why)))
	}
	send(flushPacket)
	if banded {
		_, _ = io.WriteString(w, flushPacket)
	}
}

func packet(data string) string { return fmt.Sprintf("%04x%s", 4+len(data), data) }
