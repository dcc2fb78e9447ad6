package vault

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxSSHCertificateLife bounds how long a certificate can outlast its task, since nothing revokes one.
const maxSSHCertificateLife = time.Hour

// ParseSSHKey reads the secret of an SSH credential: a private key in PEM, and perhaps its certificate after that.
func ParseSSHKey(secret string) (ssh.AlgorithmSigner, error) {
	signer, err := ssh.ParsePrivateKey([]byte(secret))
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		return nil, errors.New("its key has a passphrase: remove that with `ssh-keygen -p`")
	}
	if err != nil { // which could quote the secret
		return nil, errors.New("its value is not a private key: store the whole file that ssh-keygen wrote, not the .pub")
	}
	if _, rest := pem.Decode([]byte(secret)); len(bytes.TrimSpace(rest)) > 0 {
		key, _, _, _, _ := ssh.ParseAuthorizedKey(rest) // it is nil if this fails
		certificate, ok := key.(*ssh.Certificate)
		if !ok {
			return nil, errors.New("its key is followed by something other than a certificate")
		}
		signer, err = ssh.NewCertSigner(certificate, signer)
		if err != nil {
			return nil, errors.New("its certificate is for another key")
		}
	}
	withAlgorithms, ok := signer.(ssh.AlgorithmSigner)
	if kind := signer.PublicKey().Type(); !ok || kind == "ssh-dss" {
		return nil, fmt.Errorf("its key is of type %s: make an Ed25519, ECDSA or RSA one", kind)
	}
	return withAlgorithms, nil
}

// sshKey returns a source that refuses what [ParseSSHKey] would.
func sshKey(read func(context.Context) (Secret, error)) func(context.Context) (Secret, error) {
	return func(ctx context.Context) (Secret, error) {
		secret, err := read(ctx)
		if err == nil {
			_, err = ParseSSHKey(secret.Reveal())
		}
		return secret, err
	}
}

// An sshCertificate is a key that is made here, so that not even Vault sees it, with a certificate
// from Vault's SSH engine. Both are replaced when they are asked for in the last third of its life.
type sshCertificate struct {
	plan.VaultSecret
	session *session

	secret           Secret
	renewAt, expires time.Time
	accessor         string // of the token for which it was signed
}

func (c *sshCertificate) read(ctx context.Context) (Secret, error) {
	sameToken := c.accessor == orEmpty(c.session.accessor.Load())
	if sameToken && time.Now().Before(c.renewAt) {
		return c.secret, nil
	}
	err := c.renew(ctx)
	if err == nil || IsOutage(err) && sameToken && time.Until(c.expires) > minLease {
		return c.secret, nil
	}
	return Secret{}, fmt.Errorf("get a certificate from %s: %w", c.Path, err)
}

func (c *sshCertificate) renew(ctx context.Context) error {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	signer, err := ssh.NewSignerFromKey(private)
	if err != nil {
		return err
	}
	data := map[string]any{"public_key": plan.FormatSSHKey(signer.PublicKey()), "cert_type": "user"}
	maps.Copy(data, c.Data)
	var accessor string
	reply, err := c.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
		accessor = orEmpty(c.session.accessor.Load())
		return vault.WriteWithContext(ctx, c.Path, data)
	})
	switch {
	case hasStatus(err, http.StatusForbidden):
		return fmt.Errorf("%w. Grant update on it to %s", err, c.session.principal())
	case err != nil:
		return err
	case reply == nil:
		return errNotVault
	}

	block, err := ssh.MarshalPrivateKey(private, "")
	if err != nil {
		return err
	}
	signed, _ := reply.Data["signed_key"].(string)
	text := string(pem.EncodeToMemory(block)) + signed
	certified, err := ParseSSHKey(text)
	if err != nil {
		return err
	}
	certificate, ok := certified.PublicKey().(*ssh.Certificate)
	if !ok {
		return errors.New("the reply has no signed_key: the path must be in an SSH engine")
	}
	// A minute allows for the difference between Vault's clock and ours.
	now := time.Now()
	if certificate.ValidBefore > uint64(now.Add(maxSSHCertificateLife+time.Minute).Unix()) {
		return fmt.Errorf("it lasts over %s, and nothing revokes it when the task ends: lower ttl in data", plan.FormatDuration(maxSSHCertificateLife))
	}
	life := time.Unix(int64(certificate.ValidBefore), 0).Sub(now)
	if life < minLease {
		return fmt.Errorf("it lasts under %s: raise ttl in data, or set the clocks of this host and Vault", minLease)
	}
	c.secret, c.accessor = Secret{&text}, accessor
	c.renewAt, c.expires = now.Add(life*2/3-secretLifetime), now.Add(life)
	return nil
}

// sshWrites make each SSH engine, CA and role that is missing. A role whose name starts with
// paddock- is kept up to date, and any other is its administrator's.
func sshWrites(roles []plan.VaultRole) (writes []write) {
	requests := map[string][]map[string]any{}
	for _, role := range roles {
		for _, signer := range role.SSHSigners {
			requests[signer.Path] = append(requests[signer.Path], signer.Data)
		}
	}
	for _, signPath := range slices.Sorted(maps.Keys(requests)) {
		mount, role := path.Dir(path.Dir(signPath)), path.Base(signPath)
		if templated(mount) != mount {
			continue // there is one for each namespace or job
		}
		if enable := "sys/mounts/" + mount; !slices.ContainsFunc(writes, func(w write) bool { return w.path == enable }) {
			writes = append(writes,
				write{path: enable, data: map[string]any{"type": "ssh"}, unlessPresent: true},
				write{path: mount + "/config/ca", data: map[string]any{"generate_signing_key": true, "key_type": "ed25519"}, unlessPresent: true})
		}
		if templated(role) == role {
			writes = append(writes, write{path: mount + "/roles/" + role, data: sshRole(requests[signPath]), unlessPresent: !strings.HasPrefix(role, "paddock-")})
		}
	}
	return writes
}

// sshRole returns a role that signs only for the users of some requests. Its certificates have only the
// extensions that those name, so sshd itself refuses a terminal and forwarding.
func sshRole(requests []map[string]any) map[string]any {
	var users, extensions []string
	namesKeys := false
	for _, data := range requests {
		users = append(users, fmt.Sprint(data["valid_principals"]))
		asked, _ := data["extensions"].(map[string]any)
		extensions = slices.AppendSeq(extensions, maps.Keys(asked))
		namesKeys = namesKeys || data["key_id"] != nil
	}
	list := func(names []string) string {
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), ",")
	}
	return map[string]any{
		"key_type": "ca", "allow_user_certificates": true, "allowed_users": list(users),
		"allowed_extensions": list(extensions), "allow_user_key_ids": namesKeys, "max_ttl": maxSSHCertificateLife.String(),
	}
}
