package gateway

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// sendAroundUrgentByte sends two texts with a byte of urgent data between them, as Telnet and FTP do.
func sendAroundUrgentByte(conn *net.TCPConn, before, after string) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	_, beforeErr := io.WriteString(conn, before)
	controlErr := raw.Control(func(fd uintptr) { err = unix.Send(int(fd), []byte("!"), unix.MSG_OOB) })
	_, afterErr := io.WriteString(conn, after)
	return errors.Join(beforeErr, controlErr, err, afterErr)
}

func TestWhatFollowsUrgentDataIsRelayedAndCounted(t *testing.T) {
	const want = "before, after"
	for name, closesFirst := range map[string]bool{"the sender waits": false, "the sender has closed": true} {
		t.Run(name, func(t *testing.T) {
			sender, src := testenv.TCPPair(t)
			dst, receiver := testenv.TCPPair(t)
			err := errors.Join(sendAroundUrgentByte(sender, "before, ", "after"), receiver.SetDeadline(time.Now().Add(time.Minute)))
			if closesFirst {
				err = errors.Join(err, sender.CloseWrite())
			}
			if err != nil {
				t.Fatal(err)
			}
			counted, ended := 0, make(chan error, 1)
			go func() { ended <- pump(dst, src, nil, func(n int) error { counted += n; return nil }) }()

			got := make([]byte, len(want))
			if n, err := io.ReadFull(receiver, got); err != nil || string(got) != want {
				t.Fatalf("%q arrived, want %q: %v", got[:n], want, err)
			}
			_ = sender.Close()
			if err := <-ended; err != nil || counted != len(want) {
				t.Errorf("the pump counted %d bytes, and ended with %v", counted, err)
			}
		})
	}
}
