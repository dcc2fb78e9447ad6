package sshbroker

import (
	"bytes"
	"testing"

	"golang.org/x/crypto/ssh"
)

func FuzzFindKeyExchangeReply(f *testing.F) {
	f.Add([]byte("SSH-2.0-x\r\n\x00\x00\x00\x03\x01\x14\x00"), []byte("signature"))
	f.Fuzz(func(t *testing.T, sent, signature []byte) {
		_, _ = findKeyExchangeReply(sent)

		packet := func(payload []byte) []byte {
			return ssh.Marshal(struct{ Packet []byte }{append(append([]byte{4}, payload...), 0, 0, 0, 0)})
		}
		ignored := packet(append([]byte{2}, sent...))
		whole := bytes.Join([][]byte{[]byte("Welcome\r\nSSH-2.0-x\r\n"), ignored, packet(ssh.Marshal(keyExchangeReply{Signature: signature})), sent}, nil)
		if reply, err := findKeyExchangeReply(whole); err != nil || !bytes.Equal(reply.Signature, signature) {
			t.Errorf("got %+v, %v", reply, err)
		}
	})
}
