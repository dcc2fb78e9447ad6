package machine

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// remember returns a fact about a program that takes a while to find, such as its version.
// It keeps the answer in cacheDir, for as long as the program's file does not change.
func remember(cacheDir, fact, program string, find func() (string, error)) (string, error) {
	var stat unix.Stat_t
	if err := unix.Stat(program, &stat); err != nil {
		return "", fmt.Errorf("find the %s of %s: %w", fact, program, err)
	}
	// Inode numbers are reused and packages set the modification time, so use the change time.
	key := sha256.Sum256(fmt.Appendln(nil, program, stat.Ino, stat.Size, stat.Ctim.Nano()))
	path := filepath.Join(cacheDir, fmt.Sprintf("%s-%x", fact, key[:12]))
	if known, _ := os.ReadFile(path); len(known) > 0 {
		return string(known), nil
	}
	answer, err := find()
	if err != nil {
		return "", err
	}
	_ = atomicfile.WriteFile(path, []byte(answer), 0o600) // without it, the next start is only slower
	return answer, nil
}
