package sandbox

import (
	"errors"
	"io/fs"
	"net"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/unixsock"
	"github.com/paddock-sandbox/paddock/internal/wire"
)

func (s *Sandbox) dial() (net.Conn, error) {
	conn, err := unixsock.Dial(s.dir.controlPath())
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) {
		return nil, ErrEnded
	}
	return conn, err
}

// Connect runs use on a new connection to the supervisor, which speaks package control.
func (s *Sandbox) Connect(use func(*wire.Client) error) error {
	conn, err := s.dial()
	if err != nil {
		return err
	}
	client := wire.NewClient(conn)
	defer client.Close()
	return use(client)
}
