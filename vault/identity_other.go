//go:build !linux

package vault

import (
	"errors"
	"os"
)

// open fails, since only a Linux node runs the tasks that have an identity.
func (Identity) open(string) (*os.File, error) { return nil, errors.ErrUnsupported }
