package process

import (
	"bytes"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

func FuzzHostileCommand(f *testing.F) {
	f.Add("4out\n5err\n1{\"code\": 7}\n4late")
	f.Add("1{\"code\": 137, \"signal\": 9}")
	f.Add("1{\"code\": 0, \"signal\": 9}")
	f.Add("3\n3\n1{\"code\": 256}")
	f.Add("2failed")
	f.Fuzz(func(t *testing.T, frames string) {
		const run wire.Op[wire.None, wire.None] = "run"
		_, stream, err := run.Open(t.Context(), fuzztest.Peer(t, "1{}\n"+frames, string(run)), wire.None{})
		if err != nil {
			t.Fatal(err)
		}
		var output bytes.Buffer
		exit, err := Attach(t.Context(), stream, IO{Stdout: &output, Stderr: &output})
		if exit.Code < 0 || exit.Code > 255 || exit.Signal != 0 && exit.Code != 128+exit.Signal || output.Len() > len(frames) {
			t.Errorf("got %+v after %d bytes", exit, output.Len())
		}
		if err == nil && !strings.Contains("\n"+frames, "\n1") {
			t.Error("a command that gave no status has one")
		}
	})
}

func FuzzParseSignal(f *testing.F) {
	for _, name := range []string{"SIGTERM", " hup", "9", "SIGRTMIN+30", "RTMIN+255"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if signal, err := ParseSignal(name); err == nil && (signal < 1 || signal > lastSignal) {
			t.Errorf("got signal %d", signal)
		}
	})
}
