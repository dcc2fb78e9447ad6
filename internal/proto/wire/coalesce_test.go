package wire

import (
	"bytes"
	"io"
	"net"
	"testing"
)

func TestCoalescedWritesArriveWholeAndBeforeTheClose(t *testing.T) {
	near, far := net.Pipe()
	var want bytes.Buffer
	go func() {
		conn := Coalesce(near)
		defer conn.Close()
		for size := range 300 {
			_, _ = io.MultiWriter(&want, conn).Write(bytes.Repeat([]byte{byte(size)}, size*size%9000))
		}
	}()
	got, err := io.ReadAll(far)
	if err != nil || !bytes.Equal(got, want.Bytes()) {
		t.Errorf("%d bytes arrived that are not the %d written: %v", len(got), want.Len(), err)
	}
}

func TestCoalescedWriteNeedsNoOtherToPushIt(t *testing.T) {
	near, far := net.Pipe()
	defer far.Close()
	_, _ = Coalesce(near).Write([]byte("x"))
	if n, err := far.Read(make([]byte, 2)); n != 1 {
		t.Errorf("read %d bytes: %v", n, err)
	}
}

func TestCoalescerClosesOnAPeerThatReadsNothing(t *testing.T) {
	near, far := net.Pipe()
	defer far.Close()
	conn := Coalesce(near)
	_, _ = conn.Write([]byte("x"))
	_ = conn.Close()
	if _, err := conn.Write([]byte("y")); err == nil {
		t.Error("a write after the close succeeded")
	}
}
