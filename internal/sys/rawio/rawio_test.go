package rawio

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestMoreThanTheSocketsHoldArrivesWhole(t *testing.T) {
	want := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	sender, src := testenv.TCPPair(t)
	dst, receiver := testenv.TCPPair(t)
	go func() {
		defer sender.Close()
		_, _ = New(sender).Write(want)
	}()
	permitted, ended := 0, make(chan error, 1)
	go func() {
		defer dst.Close()
		var err error
		for err == nil {
			err = Splice(dst, src, func(n int) error { permitted += n; return nil })
		}
		ended <- err
	}()
	got, err := io.ReadAll(New(receiver))
	if err != nil || !bytes.Equal(got, want) {
		t.Fatalf("%d bytes arrived that are not the %d sent: %v", len(got), len(want), err)
	}
	if err := <-ended; !errors.Is(err, io.EOF) || permitted != len(want) {
		t.Errorf("the splices counted %d bytes, and ended with %v", permitted, err)
	}
}

func TestRefusedBytesReachNobody(t *testing.T) {
	sender, src := testenv.TCPPair(t)
	dst, receiver := testenv.TCPPair(t)
	for text, verdict := range map[string]error{"x": errors.ErrUnsupported, "y": io.ErrShortWrite} {
		_, _ = io.WriteString(sender, text)
		if err := Splice(dst, src, func(int) error { return verdict }); !errors.Is(err, verdict) {
			t.Fatalf("a refused splice gave %v", err)
		}
	}
	_, _ = io.WriteString(sender, "z")
	err := errors.Join(Splice(dst, src, func(int) error { return nil }), dst.Close())
	if got, _ := io.ReadAll(receiver); string(got) != "z" || err != nil {
		t.Errorf("%q arrived: %v", got, err)
	}
}

func TestErrorsAreThoseOfPackageNet(t *testing.T) {
	for want, cause := range map[error]func(near, far *net.TCPConn){
		os.ErrDeadlineExceeded: func(near, _ *net.TCPConn) { _ = near.SetDeadline(time.Unix(1, 0)) },
		net.ErrClosed:          func(near, _ *net.TCPConn) { _ = near.Close() },
		syscall.ECONNRESET:     func(_, far *net.TCPConn) { _, _ = far.SetLinger(0), far.Close() },
	} {
		near, far := testenv.TCPPair(t)
		cause(near, far)
		_, err := Read(near, make([]byte, 1))
		if failed, ok := errors.AsType[*net.OpError](err); !ok || failed.Op != "read" || !errors.Is(err, want) {
			t.Errorf("a read gave %v, want %v", err, want)
		}
		n, err := Write(near, []byte("x"))
		if failed, ok := errors.AsType[*net.OpError](err); !ok || failed.Op != "write" || n != 0 {
			t.Errorf("after %v, a write gave %d, %v", want, n, err)
		}
	}
}
