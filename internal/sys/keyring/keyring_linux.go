package keyring

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

const (
	keyType = "user"
	// maxSize is the most that a key of that type holds.
	maxSize = 32767
)

// Store keeps a secret under a name, in place of any that has it.
func Store(name string, secret []byte) error {
	return asPossessor(func() error {
		_, err := unix.AddKey(keyType, name, secret, unix.KEY_SPEC_USER_KEYRING)
		return err
	})
}

// Take returns a secret and removes it. The error is fs.ErrNotExist if there is none.
func Take(name string) ([]byte, error) { return read(name, true) }

// Read is like [Take], but leaves the secret there.
func Read(name string) ([]byte, error) { return read(name, false) }

func read(name string, remove bool) (secret []byte, err error) {
	err = asPossessor(func() error {
		id, err := unix.KeyctlSearch(unix.KEY_SPEC_USER_KEYRING, keyType, name, 0)
		if errors.Is(err, unix.ENOKEY) {
			return fs.ErrNotExist
		} else if err != nil {
			return err
		}
		buf := make([]byte, maxSize)
		n, err := unix.KeyctlBuffer(unix.KEYCTL_READ, id, buf, 0)
		if err != nil {
			return err
		}
		secret = buf[:n]
		if remove {
			_, err = unix.KeyctlInt(unix.KEYCTL_UNLINK, id, unix.KEY_SPEC_USER_KEYRING, 0, 0)
		}
		return err
	})
	return secret, err
}

// asPossessor runs f on a thread that possesses the user's keys, which a service of systemd's
// does not by itself.
func asPossessor(f func() error) error {
	err := thread.Do(func() error {
		if _, err := unix.KeyctlInt(unix.KEYCTL_LINK, unix.KEY_SPEC_USER_KEYRING, unix.KEY_SPEC_THREAD_KEYRING, 0, 0); err != nil {
			return err
		}
		return f()
	})
	if err != nil {
		return fmt.Errorf("use the kernel's keyring: %w", err)
	}
	return nil
}
