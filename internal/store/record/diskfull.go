package record

import (
	"errors"
	"syscall"
	"time"
)

// diskFullTimeout is how long each step in ending a record waits for a full disk.
const diskFullTimeout = 10 * time.Second

// retryWhileDiskFull repeats write for as long as the disk is full, up to diskFullTimeout.
func retryWhileDiskFull(write func() error) error {
	for deadline := time.Now().Add(diskFullTimeout); ; time.Sleep(100 * time.Millisecond) {
		if err := write(); !errors.Is(err, syscall.ENOSPC) || time.Now().After(deadline) {
			return err
		}
	}
}
