package vault

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// A refresh is what an issuer gave for a refresh token, which may now be spent.
type refresh struct {
	Version int `json:"version"`
	// Spent is a digest.
	Spent        string `json:"spent"`
	RefreshToken string `json:"refresh_token"`
	// Token is for the requests whose digest is Terms. It is zero if it was of no use.
	Terms string      `json:"terms"`
	Token accessToken `json:"token"`
}

// A pendingDir keeps each refresh on the host's disk until it is in its store. Any task on the
// host that finds the spent token in the store can so finish the job, also after a crash.
//
// A file is encrypted with the spent token, so only those who can read the store can read it.
// A pendingDir of "" keeps nothing.
type pendingDir string

// owner names the directory and its host, for people and for other hosts.
func (d pendingDir) owner() string {
	host, _ := os.Hostname() // the path then stands alone
	return host + ":" + string(d)
}

func (d pendingDir) path(spentDigest string) string { return filepath.Join(string(d), spentDigest) }

func pendingCipher(spent string) (cipher.AEAD, error) {
	key, err := hkdf.Key(sha256.New, []byte(spent), nil, "paddock pending refresh", 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// add keeps what was given for a refresh token.
func (d pendingDir) add(spent string, r refresh) error {
	if d == "" {
		return nil
	}
	aead, err := pendingCipher(spent)
	if err != nil {
		return err
	}
	r.Version = journalVersion
	text, _ := json.Marshal(r) // it has strings and times
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	if err := atomicfile.WriteFile(d.path(r.Spent), aead.Seal(nil, nil, text, nil), 0o600); err != nil {
		return err
	}
	return atomicfile.Sync(string(d), filepath.Dir(string(d)))
}

// find returns what was given for a refresh token, or nil if that is not here.
func (d pendingDir) find(spent string) (*refresh, error) {
	if d == "" {
		return nil, nil
	}
	path := d.path(digest(spent))
	sealed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	aead, err := pendingCipher(spent)
	if err != nil {
		return nil, err
	}
	r := new(refresh)
	text, err := aead.Open(nil, nil, sealed, nil)
	if err == nil {
		err = versioned.Decode(text, journalVersion, r)
	}
	if err != nil {
		return nil, fmt.Errorf("read the new refresh token in %s: %w", path, err)
	}
	return r, nil
}

func (d pendingDir) remove(r *refresh) {
	if d != "" && r.Spent != "" { // or else the path is the directory's, in which another task may be about to write
		_ = os.Remove(d.path(r.Spent)) // there may be none
	}
}
