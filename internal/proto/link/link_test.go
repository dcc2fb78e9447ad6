package link

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fakeVMM is a guest that echoes, as do its clones.
type fakeVMM struct{ calls chan io.ReadWriteCloser }

// connect returns the host's end of the guest's next connection.
func (r fakeVMM) connect() net.Conn {
	host, guest := net.Pipe()
	r.calls <- guest
	return host
}

func newFakeVMM(t *testing.T) (fakeVMM, net.Conn) {
	r := fakeVMM{make(chan io.ReadWriteCloser, 1)}
	conn := r.connect()
	guest, err := NewGuest(func() (io.ReadWriteCloser, error) { return <-r.calls, nil }, echo)
	must(t, err)
	echo(guest)
	return r, conn
}

// echo reads whether or not it can write, as package wire does.
func echo(g *Guest) {
	chunks := make(chan []byte, 1<<12)
	go func() {
		defer close(chunks)
		for {
			chunk := make([]byte, 1000)
			n, err := g.Read(chunk)
			if err != nil {
				return
			}
			chunks <- chunk[:n]
		}
	}()
	go func() {
		for chunk := range chunks {
			_, _ = g.Write(chunk) // the test misses what is lost
		}
	}()
}

func TestParkingLosesAndRepeatsNothing(t *testing.T) {
	r, conn := newFakeVMM(t)
	host := NewHost(conn)
	defer host.Close()
	sent := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		for rest := sent; len(rest) > 0; rest = rest[min(len(rest), 1777):] {
			_, _ = host.Write(rest[:min(len(rest), 1777)])
		}
	}()
	echoed := make(chan []byte)
	go func() {
		got := make([]byte, len(sent))
		_, _ = io.ReadFull(host, got)
		go func() { _, _ = io.Copy(io.Discard, host) }()
		echoed <- got
	}()

	for round := range 200 {
		must(t, host.Park(t.Context()))
		if round%2 == 0 {
			must(t, host.Resume(nil))
		} else {
			must(t, host.Resume(r.connect()))
		}
	}
	if !bytes.Equal(<-echoed, sent) {
		t.Error("the echo differs from what was sent")
	}
}

func TestACloneStartsAfresh(t *testing.T) {
	r, conn := newFakeVMM(t)
	original := NewHost(conn)
	go func() { _, _ = io.Copy(io.Discard, original) }()
	_, err := original.Write(make([]byte, 1<<16))
	must(t, errors.Join(err, original.Park(t.Context()), original.Close()))

	clone, err := Adopt(r.connect())
	must(t, err)
	defer clone.Close()
	_, err = clone.Write([]byte("hello"))
	must(t, err)
	got := make([]byte, 5)
	if _, err := io.ReadFull(clone, got); err != nil || string(got) != "hello" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestAGuestCannotStallTheHost(t *testing.T) {
	conn, guest := net.Pipe()
	go func() { _, _ = guest.Write(make([]byte, headerSize)) }()
	host := NewHost(conn)
	if _, err := host.Read(make([]byte, 1)); err == nil {
		t.Error("the guest parked the link by itself")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := host.Park(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("parking with a deaf guest: %v", err)
	}
}
