// Package guestbin embeds the guest agent, so that Paddock is one file and a
// supervisor never meets an agent from another build.
package guestbin

import (
	"embed"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cespare/xxhash/v2"

	"github.com/paddock-sandbox/paddock/internal/atomicfile"
)

//go:embed bin
var files embed.FS

const name = "bin/paddock-guest"

var errMissing = errors.New("this paddock was built without its guest agent; build it with `make build`")

// Check reports whether this build has an agent.
func Check() error {
	if _, err := files.Open(name); err != nil {
		return errMissing
	}
	return nil
}

// Bytes returns the agent's executable.
func Bytes() ([]byte, error) {
	agent, err := files.ReadFile(name)
	if err != nil {
		return nil, errMissing
	}
	return agent, nil
}

// Install returns the path of the agent's executable under cacheDir, and writes it
// there if this build has not done so before.
func Install(cacheDir string) (string, error) {
	// This only has to tell builds apart; nobody hostile chooses the content.
	sum := xxhash.New()
	if err := copyTo(sum); err != nil {
		return "", err
	}
	path := filepath.Join(cacheDir, fmt.Sprintf("guest-%016x", sum.Sum64()), filepath.Base(name))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	return path, atomicfile.Write(path, 0o555, copyTo)
}

// copyTo spares each start the megabytes that [Bytes] allocates.
func copyTo(w io.Writer) error {
	agent, err := files.Open(name)
	if err != nil {
		return errMissing
	}
	_, err = io.Copy(w, agent)
	return err
}
