package gitpush

import (
	"slices"
	"strings"
	"testing"
)

var (
	anyID  = strings.Repeat("a", 40)
	update = anyID + " " + anyID + " "
)

func TestRead(t *testing.T) {
	head := packet("shallow "+anyID+"\n") + packet(update+"refs/heads/a\x00 report-status") + packet(update+"refs/heads/b\n") + flushPacket
	body := strings.NewReader(head + "PACK")
	p, err := Read(body)
	if err != nil || !slices.Equal(p.Refs, []string{"refs/heads/a", "refs/heads/b"}) || !p.WantsStatus() || string(p.Head) != head || body.Len() != len("PACK") {
		t.Errorf("got %+v, %v", p, err)
	}
	if p, err := Read(strings.NewReader(flushPacket)); err != nil || len(p.Refs) > 0 {
		t.Errorf("git's probe gave %+v, %v", p, err)
	}
	for _, capability := range []string{"push-options", "push-options=x"} { // git takes either
		p, err := Read(strings.NewReader(packet(update+"refs/heads/a\x00"+capability) + flushPacket + packet("ci.skip") + flushPacket + "PACK"))
		if err != nil || !slices.Equal(p.Options, []string{"ci.skip"}) {
			t.Errorf("%s: got %+v, %v", capability, p, err)
		}
	}
	for name, body := range map[string]string{
		"empty":               "",
		"with no end":         packet(update + "refs/heads/a"),
		"cut short":           packet(update + "refs/heads/a")[:50],
		"a delimiter":         "0001" + flushPacket,
		"signed":              packet("push-cert\x00report-status") + flushPacket,
		"two in one packet":   packet(update+"refs/heads/a\n"+update+"refs/heads/main") + flushPacket,
		"a line break":        packet(update+"refs/heads/a\nmain") + flushPacket,
		"too long":            strings.Repeat(packet(update+"refs/heads/a"), 1000) + flushPacket,
		"options with no end": packet(update+"refs/heads/a\x00push-options") + flushPacket + packet("ci.skip"),
	} {
		if p, err := Read(strings.NewReader(body)); err == nil {
			t.Errorf("%s: got %+v", name, p)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(packet(update+"refs/heads/a\x00push-options") + flushPacket + packet("x") + flushPacket)
	f.Fuzz(func(t *testing.T, body string) {
		p, err := Read(strings.NewReader(body))
		if err != nil {
			return
		}
		if !strings.HasPrefix(body, string(p.Head)) || slices.ContainsFunc(p.Refs, func(ref string) bool { return strings.ContainsAny(ref, " \n\x00") }) {
			t.Errorf("got %+v", p)
		}
	})
}
