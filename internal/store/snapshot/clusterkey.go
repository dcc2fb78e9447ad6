package snapshot

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
)

// minKeySize is the least that a key's file holds.
const minKeySize = 32

// A ClusterKey is the secret of the nodes that share snapshots. It never leaves them.
type ClusterKey struct{ secret []byte }

// ReadClusterKey reads a key from a file that only its owner can read.
func ReadClusterKey(path string) (ClusterKey, error) {
	info, err := os.Stat(path)
	if err != nil {
		return ClusterKey{}, err
	}
	if info.Mode().Perm()&0o077 != 0 {
		return ClusterKey{}, fmt.Errorf("other users have access to %s: run `chmod 600` on it", path)
	}
	secret, err := os.ReadFile(path)
	secret = bytes.TrimSpace(secret)
	if err == nil && len(secret) < minKeySize {
		err = fmt.Errorf("%s has fewer than %d bytes: fill it with `openssl rand -hex 32`", path, minKeySize)
	}
	return ClusterKey{secret}, err
}

// Derive returns 32 bytes that only the key and the same labels give.
func (k ClusterKey) Derive(labels ...string) []byte {
	key, _ := hkdf.Key(sha256.New, k.secret, nil, fmt.Sprintf("paddock 1 %q", labels), 32) // only a great length fails
	return key
}

// tag names a snapshot in the registry, and tells nothing of it.
func (k ClusterKey) tag(ref Ref) string {
	return hex.EncodeToString(k.Derive("tag", ref.Namespace, ref.Name)[:20])
}

// sealer encrypts and authenticates the index of one name. No other name's index opens with it.
func (k ClusterKey) sealer(ref Ref) cipher.AEAD {
	block, _ := aes.NewCipher(k.Derive("index", ref.Namespace, ref.Name)) // the key has the right size
	sealer, _ := cipher.NewGCMWithRandomNonce(block)
	return sealer
}

// crypt encrypts or decrypts the bytes that have a digest. Each digest has its own key, so a
// namespace stores a file once. The index authenticates the result.
func (k ClusterKey) crypt(namespace, digest string, r io.Reader) io.Reader {
	block, _ := aes.NewCipher(k.Derive("file", namespace, digest)) // the key has the right size
	return cipher.StreamReader{S: cipher.NewCTR(block, make([]byte, aes.BlockSize)), R: r}
}
