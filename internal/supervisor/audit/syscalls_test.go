package audit

import (
	"encoding/binary"
	"testing"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestAbsolute(t *testing.T) {
	for name, want := range map[ebpf.Name]string{
		{Place: "/a/b", Text: "c"}:         "/a/b/c",
		{Place: "/a/b", Text: ".././/c/"}:  "/a/c",
		{Place: "/a/b", Text: "link/../c"}: "/a/b/link/../c",
		{Place: "/", Text: "/../c"}:        "/c",
		{Place: "/", Text: "/"}:            "/",
		{Place: "/a\xff"}:                  `/a\xff`,
		{Text: "../literal"}:               "../literal",
	} {
		if got := absolute(name); got != want {
			t.Errorf("%q: got %q, want %q", name, got, want)
		}
	}
}

func TestLossIsWrittenDown(t *testing.T) {
	var got []record.Event
	batch := ebpf.Batch{Skipped: 2}
	batch.Lost[ebpf.Socket] = 5
	err := NewDecoder(plan.Plan{}, record.Guest, 0, func(e record.Event) { got = append(got, e) }).Record(batch)
	if err != nil || len(got) != 2 || got[0].Of != record.TypeSocket || got[0].Count != 5 || got[1].Type != record.TypeLost {
		t.Errorf("got %+v and %v", got, err)
	}
}

func TestAMalformedBatchIsALoss(t *testing.T) {
	var got []record.Event
	batch := ebpf.Batch{Samples: append(sample(ebpf.Exit, 0, ""), 0xff)}
	err := NewDecoder(plan.Plan{}, record.Guest, 0, func(e record.Event) { got = append(got, e) }).Record(batch)
	if err == nil || len(got) != 2 || got[0].Type != record.TypeExit || got[1].Type != record.TypeLost {
		t.Errorf("got %+v and %v", got, err)
	}
}

// sample returns a batch's samples for one event, whose first text is given.
func sample(kind ebpf.Kind, call uint32, text string) []byte {
	event := make([]byte, 88)
	binary.LittleEndian.PutUint32(event[56:], call)
	binary.LittleEndian.PutUint16(event[72:], uint16(len(text)))
	binary.LittleEndian.PutUint32(event[80:], uint32(kind))
	return append(binary.LittleEndian.AppendUint16(nil, uint16(len(event)+len(text))), append(event, text...)...)
}

// FuzzHostileGuest shows that whatever a guest sends, it cannot speak for the host.
func FuzzHostileGuest(f *testing.F) {
	for kind := range ebpf.Kind(len(types) + 1) {
		f.Add(sample(kind, unix.SYS_FCHMOD, "/x\xff"))
		f.Add(sample(kind, unix.SYS_CONNECT, "\x02\x00\x00\x50\x7f\x00\x00\x01"))
		f.Add(sample(kind, unix.SYS_BIND, "\x01\x00\x00abstract")[:95])
	}
	f.Fuzz(func(t *testing.T, samples []byte) {
		_ = NewDecoder(plan.Plan{Privileged: true}, record.Guest, 0, func(e record.Event) {
			if e.Source != record.Guest || !e.Untrusted || (e.UID == nil) != (e.Type == record.TypeLost) || !utf8.ValidString(e.Path+e.Target+e.Dir) {
				t.Errorf("got %+v", e)
			}
		}).Record(ebpf.Batch{Samples: samples})
	})
}
