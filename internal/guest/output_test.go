package guest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func TestAReaderGetsAllOutputAndALaterOneTheEnd(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		r := newOutputBuffer()
		early, done := r.addReader(0), make(chan error)
		var got, want [2]bytes.Buffer
		go func() { done <- r.copyTo(t.Context(), early, process.IO{Stdout: &got[0], Stderr: &got[1]}) }()

		var all []byte
		for i := range random.IntN(50) {
			data, stream := bytes.Repeat([]byte{byte(i)}, 1+random.IntN(1<<random.IntN(16))), random.IntN(2)
			_, _ = outputWriter{r, stream == 1}.Write(data)
			want[stream].Write(data)
			all = append(all, data...)
		}
		r.close()
		if err := <-done; err != nil || got[0].String() != want[0].String() || got[1].String() != want[1].String() {
			t.Fatalf("the reader got other output than was written (%v)", err)
		}

		var end bytes.Buffer
		err := r.copyTo(t.Context(), r.addReader(0), process.IO{Stdout: &end, Stderr: &end})
		if err != nil || !bytes.HasSuffix(all, end.Bytes()) || end.Len() < min(len(all), interact.MaxReplay) || end.Len() > 2*interact.MaxReplay {
			t.Fatalf("%d of %d bytes were replayed (%v)", end.Len(), len(all), err)
		}
	}
}

func TestOutputWaitsForAStalledReaderUntilAnotherComes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const chunks, size = 100, 8 << 10
		r := newOutputBuffer()
		stalled := r.addReader(0)
		go func() {
			for range chunks {
				_, _ = outputWriter{outputBuffer: r}.Write(make([]byte, size))
			}
			r.close()
		}()
		time.Sleep(time.Hour)
		if r.size() > interact.MaxReplay+size {
			t.Errorf("%d bytes were written past a reader that took none", r.size())
		}

		var got bytes.Buffer
		began := time.Now()
		if err := r.copyTo(t.Context(), r.addReader(0), process.IO{Stdout: &got}); err != nil || got.Len() != chunks*size || time.Since(began) != maxLag {
			t.Errorf("the second reader got %d bytes in %s (%v)", got.Len(), time.Since(began), err)
		}
		if err := r.copyTo(t.Context(), stalled, process.IO{Stdout: io.Discard}); !errors.Is(err, wire.Limit) {
			t.Errorf("the first was told %v", err)
		}
	})
}
