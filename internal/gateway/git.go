package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxCommands bounds the list of refs that starts a push: about 500 of them.
	maxCommands = 64 << 10
	// flushPacket ends a list in git's framing, where four hex digits give each length.
	flushPacket = "0000"
)

// A push is the start of a request to git-receive-pack. See gitprotocol-pack(5).
type push struct {
	refs         []string
	capabilities []string
}

func (x *exchange) readPush(r *http.Request) (*push, error) {
	head, err := x.peek(r, maxCommands)
	if err != nil {
		return nil, err
	}
	p, err := parsePush(head)
	if codingOf(r.Header, "Content-Encoding") != "" {
		err = errors.New("it is compressed")
	}
	if err != nil {
		return nil, x.deny(r.Context(), x.target, plan.DenyUninspectable, "this push cannot be checked against push_branches, because %v; push fewer refs, unsigned, with git itself", err)
	}
	return p, nil
}

// parsePush accepts only what git itself sends, since a server might find other
// refs than we do in anything else.
func parsePush(data []byte) (*push, error) {
	p := new(push)
	for !bytes.HasPrefix(data, []byte(flushPacket)) {
		length, err := strconv.ParseUint(string(data[:min(len(data), 4)]), 16, 16)
		if err != nil || length <= 4 || int(length) > len(data) {
			return nil, errors.New("its list of refs is malformed or too long")
		}
		line, capabilities, _ := strings.Cut(strings.TrimSuffix(string(data[4:length]), "\n"), "\x00")
		p.capabilities, data = append(p.capabilities, strings.Fields(capabilities)...), data[length:]

		switch words := strings.Split(line, " "); {
		case len(words) == 2 && words[0] == "shallow" && isObjectID(words[1]):
		case len(words) == 3 && isObjectID(words[0]) && isObjectID(words[1]) && !strings.ContainsFunc(words[2], func(r rune) bool { return r < ' ' }):
			p.refs = append(p.refs, words[2])
		default:
			return nil, errors.New("it is signed, or has a line that is not an update of a ref")
		}
	}
	return p, nil
}

func isObjectID(s string) bool {
	return (len(s) == 40 || len(s) == 64) && strings.Trim(s, "0123456789abcdef") == ""
}

// wantsStatus reports whether p is a push whose client reads a status for each ref.
func (p *push) wantsStatus() bool {
	return p != nil && slices.ContainsFunc(p.capabilities, func(c string) bool { return strings.HasPrefix(c, "report-status") })
}

// reject refuses each ref as a server would, since git shows nothing of an HTTP
// error's body at this point.
func (p *push) reject(w http.ResponseWriter, r *http.Request, why string) {
	_, _ = io.Copy(io.Discard, r.Body) // git reads nothing until it has sent its pack
	w.Header().Set("Content-Type", "application/x-git-receive-pack-result")
	banded := slices.Contains(p.capabilities, "side-band-64k")
	send := func(data string) {
		if banded {
			data = packet("\x01" + data)
		}
		_, _ = io.WriteString(w, data)
	}
	send(packet("unpack ok\n"))
	for _, ref := range p.refs {
		send(packet(fmt.Sprintf("ng %.4096s %.4096s\n", ref, why)))
	}
	send(flushPacket)
	if banded {
		_, _ = io.WriteString(w, flushPacket)
	}
}

func packet(data string) string { return fmt.Sprintf("%04x%s", 4+len(data), data) }
