package sandbox

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// Dial returns a new connection to the supervisor, which speaks package control.
func (s *Sandbox) Dial() (*wire.Client, error) {
	conn, err := unixsock.Dial(s.dir.controlPath())
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) {
		return nil, ErrEnded
	} else if err != nil {
		return nil, err
	}
	return wire.NewClient(conn), nil
}

// Connect runs use on a connection from Dial, and closes that.
func (s *Sandbox) Connect(use func(*wire.Client) error) error {
	client, err := s.Dial()
	if err != nil {
		return err
	}
	defer client.Close()
	return use(client)
}
