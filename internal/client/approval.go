package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// maxKeyFile bounds how much of an SSH key's file is read.
const maxKeyFile = 64 << 10

// SignDecision approves or denies the waiting request that has an ID, signing with the SSH
// key in keyFile, and returns that request.
func (s *Sandbox) SignDecision(ctx context.Context, id string, approve bool, keyFile string) (control.ApprovalRequest, error) {
	waiting, err := s.Approvals(ctx)
	if err != nil {
		return control.ApprovalRequest{}, err
	}
	i := slices.IndexFunc(waiting, func(r control.ApprovalRequest) bool { return r.ID() == id })
	if i < 0 {
		return control.ApprovalRequest{}, control.NotWaiting(id)
	}
	request := waiting[i]
	return request, WithSigner(keyFile, func(signer ssh.Signer) error {
		decision, err := request.Decide(approve, signer)
		if err != nil {
			return err
		}
		_, err = call(ctx, s, control.Decide, decision)
		return err
	})
}

// WithSigner calls use with the private key in a file. If the file has a public key, or one
// with a passphrase, it uses the SSH agent's copy.
func WithSigner(path string, use func(ssh.Signer) error) error {
	if path == "" {
		return errors.New("a decision must be signed: add --key with your SSH key, such as ~/.ssh/id_ed25519")
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxKeyFile))
	if err != nil {
		return err
	}
	signer, err := ssh.ParsePrivateKey(text)
	if err == nil {
		return use(signer)
	}
	public, _, _, _, _ := ssh.ParseAuthorizedKey(text)
	if locked, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
		public = locked.PublicKey
	}
	if public == nil {
		return fmt.Errorf("%s is not an SSH key: make one with `ssh-keygen -t ed25519`", path)
	}

	conn, err := net.Dial("unix", os.Getenv("SSH_AUTH_SOCK"))
	if err != nil {
		return fmt.Errorf("%s needs an SSH agent, and SSH_AUTH_SOCK names none: %w", path, err)
	}
	defer conn.Close()
	signers, err := agent.NewClient(conn).Signers()
	for _, signer := range signers {
		if bytes.Equal(signer.PublicKey().Marshal(), public.Marshal()) {
			return use(signer)
		}
	}
	return errors.Join(fmt.Errorf("the SSH agent does not hold %s: add it with ssh-add", path), err)
}
