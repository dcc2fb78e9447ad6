package record

import (
	"crypto/ed25519"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// A seal is the content of seal.json. It signs the exact bytes of result.json. Those hold
// the hash of each other file and of the log's last line, which covers every earlier line.
type seal struct {
	Key       PublicKey `json:"key"`
	Signature []byte    `json:"signature"`
}

// signed returns the message that a seal signs.
func signed(result []byte) []byte { return append([]byte("paddock record seal 1\n"), result...) }

// Seal is like [WriteResult], but signs the result first. So a record that has a
// result has a seal.
func Seal(dir string, r Result, key Key) error {
	data, err := r.encode()
	if err != nil {
		return err
	}
	return retryWhileDiskFull(func() error {
		if err := atomicfile.WriteJSON(filepath.Join(dir, SealFile), seal{key.Public(), ed25519.Sign(key.private, signed(data))}); err != nil {
			return err
		}
		return storeResult(dir, data)
	})
}
