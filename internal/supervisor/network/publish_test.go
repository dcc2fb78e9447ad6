package network

import (
	"errors"
	"io"
	"testing"

	"golang.org/x/sys/unix"
)

func TestWhatFollowsUrgentDataIsPassedOn(t *testing.T) {
	sender, from := pair(t)
	to, receiver := pair(t)
	raw, err := sender.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { // only the last byte of the first is urgent
		err = errors.Join(unix.Send(int(fd), []byte("before, !"), unix.MSG_OOB), unix.Send(int(fd), []byte("after"), 0))
	}))
	must(t, errors.Join(err, sender.CloseWrite(), copier(to, from)(), to.CloseWrite()))
	if got, err := io.ReadAll(receiver); err != nil || string(got) != "before, after" {
		t.Errorf("%q arrived: %v", got, err)
	}
}
