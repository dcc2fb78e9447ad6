package record

import (
	"errors"
	"syscall"
	"time"
)

// roomPatience is how long each step in ending a record waits for a full disk.
const roomPatience = 10 * time.Second

// awaitRoom repeats write for as long as the disk is full, up to roomPatience.
func awaitRoom(write func() error) error {
	for deadline := time.Now().Add(roomPatience); ; time.Sleep(100 * time.Millisecond) {
		if err := write(); !errors.Is(err, syscall.ENOSPC) || time.Now().After(deadline) {
			return err
		}
	}
}
