package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
)

// discard removes what has been written at a path of the workload's, and leaves the files
// that the image has there.
func (w *workload) discard(path string) error {
	upper, err := os.OpenRoot(agent.UpperDir)
	if err != nil {
		return err
	}
	defer upper.Close()
	return w.inWorkloadRoot(func() error {
		var written []string
		for _, resolved := range existing(path) {
			err := fs.WalkDir(upper.FS(), resolved[1:], func(name string, _ fs.DirEntry, err error) error {
				written = append(written, "/"+name)
				return err
			})
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("list %s: %w", path, err)
			}
		}
		for _, name := range slices.Backward(written) {
			// A directory may have the image's files or a mount, and a whiteout is no file.
			if err := os.Remove(name); err != nil && !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, unix.EBUSY) && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	})
}
