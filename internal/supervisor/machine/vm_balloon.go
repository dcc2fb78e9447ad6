package machine

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

// hasBalloon reports whether the VM has the device through which its guest reports free
// memory, for the VMM to give back to the host. The balloon itself is never inflated.
func (v *vmFactory) hasBalloon() bool { return v.format >= balloonVersion }

// allowDiscards lets a VMM give back memory that it has mapped privately from a saved VM.
//
// Both VMMs first punch a hole in the file, which would reach every clone, and drop their own
// copy of the pages only if that succeeds. Their descriptor can only read, so it fails. Here
// it succeeds and does nothing. A dropped page then reads as it was saved, and not as zeros.
// The guest has been promised neither, since its balloon does not offer page poisoning.
func allowDiscards(j *jail.Jail, saved string) error {
	memory, err := os.Stat(filepath.Join(saved, memoryFile))
	if err != nil {
		return err
	}
	j.Filters = append(j.Filters, func() error {
		err := seccomp.SkipFallocate(memory)
		if errors.Is(err, unix.EBUSY) {
			return nil // our container has the one listener that Linux allows, so the VM keeps its memory
		}
		return err
	})
	return nil
}
