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
)

func connect(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	far, err = listener.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

func TestMoreThanTheSocketsHoldArrivesWhole(t *testing.T) {
	want := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	sender, src := connect(t)
	dst, receiver := connect(t)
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
	sender, src := connect(t)
	dst, receiver := connect(t)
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
		near, far := connect(t)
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
