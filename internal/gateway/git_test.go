package gateway

import (
	"slices"
	"strings"
	"testing"
)

var (
	anyID  = strings.Repeat("a", 40)
	update = anyID + " " + anyID + " "
)

func TestParsePush(t *testing.T) {
	body := packet("shallow "+anyID+"\n") + packet(update+"refs/heads/a\x00 report-status") + packet(update+"refs/heads/b\n") + flushPacket + "PACK"
	p, err := parsePush([]byte(body))
	if err != nil || !slices.Equal(p.refs, []string{"refs/heads/a", "refs/heads/b"}) || !slices.Equal(p.capabilities, []string{"report-status"}) {
		t.Errorf("got %+v, %v", p, err)
	}
	if p, err := parsePush([]byte(flushPacket)); err != nil || len(p.refs) > 0 {
		t.Errorf("git's probe gave %+v, %v", p, err)
	}
	for name, body := range map[string]string{
		"empty":             "",
		"with no end":       packet(update + "refs/heads/a"),
		"cut short":         packet(update + "refs/heads/a")[:50],
		"a delimiter":       "0001" + flushPacket,
		"signed":            packet("push-cert\x00report-status") + flushPacket,
		"two in one packet": packet(update+"refs/heads/a\n"+update+"refs/heads/main") + flushPacket,
		"a line break":      packet(update+"refs/heads/a\nmain") + flushPacket,
	} {
		if p, err := parsePush([]byte(body)); err == nil {
			t.Errorf("%s: got %+v", name, p)
		}
	}
}

func FuzzParsePush(f *testing.F) {
	f.Add(packet(update+"refs/heads/a\x00x") + flushPacket)
	f.Fuzz(func(t *testing.T, body string) {
		if p, err := parsePush([]byte(body)); err == nil && slices.ContainsFunc(p.refs, func(ref string) bool { return strings.ContainsAny(ref, " \n\x00") }) {
			t.Errorf("got %q", p.refs)
		}
	})
}
