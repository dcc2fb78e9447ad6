package vault

import (
	"crypto/ed25519"
	"encoding/pem"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSSHCertificates(t *testing.T) {
	s := startServer(t)
	signing := func(role, user, ttl string) plan.VaultSecret {
		return plan.VaultSecret{Path: "hosts/ssh/sign/" + role, Dynamic: plan.DynamicWrite, Data: map[string]any{"valid_principals": user, "ttl": ttl}}
	}
	setUp := func(signers ...plan.VaultSecret) {
		setup := &Setup{client: s.root, mount: "jwt-paddock", writes: sshWrites([]plan.VaultRole{{SSHSigners: signers}})}
		must(t, setup.Apply(t.Context()))
	}
	read := func(path, field string) any {
		reply, err := s.root.Logical().Read(path)
		must(t, err)
		return reply.Data[field]
	}
	setUp(signing("paddock-git", "old", "5m"))
	ca := read("hosts/ssh/config/ca", "public_key")
	s.write(t, "hosts/ssh/roles/own", map[string]any{"key_type": "ca", "allow_user_certificates": true, "allowed_users": "*"})
	setUp(signing("paddock-git", "git", "5m"), signing("own", "git", "5m"))
	if read("hosts/ssh/config/ca", "public_key") != ca || read("hosts/ssh/roles/own", "allowed_users") != "*" {
		t.Error("a second set-up replaced the CA or the administrator's role")
	}

	s.write(t, "sys/policy/agents", map[string]any{"policy": `path "hosts/ssh/sign/*" { capabilities = ["update"] }`})
	b := s.open(t, "agents", plan.Credential{Name: "ssh", Protocol: plan.ProtocolSSH, Vault: new(signing("paddock-git", "git", "5m"))})
	defer func() { must(t, b.Close(t.Context())) }()
	source := &sshCertificate{VaultSecret: signing("paddock-git", "git", "5m"), session: b.session}
	certificate := func() *ssh.Certificate {
		secret, err := source.read(t.Context())
		must(t, err)
		signer, err := ParseSSHKey(secret.Reveal())
		must(t, err)
		return signer.PublicKey().(*ssh.Certificate)
	}
	first := certificate()
	must(t, new(ssh.CertChecker).CheckCert("git", first))
	if first.ValidBefore-first.ValidAfter > 6*60 || len(first.Extensions) > 0 || certificate().Serial != first.Serial {
		t.Errorf("want one certificate, for minutes and with no extension: %+v", first)
	}
	source.renewAt = time.Now()
	if plan.FormatSSHKey(certificate().Key) == plan.FormatSSHKey(first.Key) {
		t.Error("the key was not replaced")
	}

	for want, asked := range map[string]plan.VaultSecret{
		"root is not a valid value": signing("paddock-git", "root", "5m"),
		"lasts over 1h":             signing("own", "git", "24h"),
		"lasts under":               signing("own", "git", "2s"),
	} {
		_, err := (&sshCertificate{VaultSecret: asked, session: b.session}).read(t.Context())
		wantError(t, err, want)
	}
}

func TestBadSSHKeysSayWhy(t *testing.T) {
	_, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	plain, err := ssh.MarshalPrivateKey(private, "")
	must(t, err)
	locked, err := ssh.MarshalPrivateKeyWithPassphrase(private, "", []byte("x"))
	must(t, err)
	key := string(pem.EncodeToMemory(plain))
	signer, err := ParseSSHKey(strings.ReplaceAll(key, "\n", "\r\n"))
	must(t, err)
	for secret, want := range map[string]string{
		plan.FormatSSHKey(signer.PublicKey()): "not the .pub",
		string(pem.EncodeToMemory(locked)):    "has a passphrase",
		key + key:                             "other than a certificate",
	} {
		_, err := ParseSSHKey(secret)
		wantError(t, err, want)
	}
}
