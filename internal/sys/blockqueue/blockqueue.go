// Package blockqueue bounds how much I/O a block device has in flight.
//
// A disk serves requests roughly in order, so each of its users gets bandwidth in proportion
// to what it has queued. With the same bound for each, they get equal shares, and one that is
// alone has the whole disk. That needs no scheduler or cgroup controller, and no knowledge of the disk.
package blockqueue

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// The bound is so many requests of so many KiB. That keeps a disk of 2 GiB/s busy at a latency of 1 ms.
const (
	Requests   = 8
	RequestKiB = 256
)

const sysBlock = "/sys/block"

// A setting is a file below a device's directory, with a value for it.
type setting struct {
	file         string
	bound, usual int // the usual value is the kernel's for a loop device
}

var settings = []setting{{"queue/max_sectors_kb", RequestKiB, 1280}, {"queue/nr_requests", Requests, 128}}

// Bound bounds the device at a path such as /dev/vda. It may wait for some RCU grace periods.
// Undo gives a loop device back the settings that it had, and is valid after an error too.
func Bound(device string) (undo func() error, err error) {
	dir := filepath.Join(sysBlock, filepath.Base(device))
	earlier := map[string]int{}
	undo = func() (err error) {
		for file, value := range earlier {
			err = errors.Join(err, write(dir, file, value))
		}
		return err
	}
	wasLeftBound := isBound(dir)
	for _, s := range settings {
		value, err := read(dir, s.file)
		if err == nil && value > s.bound {
			err = write(dir, s.file, s.bound)
			earlier[s.file] = value
		}
		if err != nil {
			return undo, fmt.Errorf("bound the queue of %s: %w", device, err)
		}
		if wasLeftBound {
			earlier[s.file] = s.usual
		}
	}
	return undo, nil
}

// Sweep lifts the bounds that killed processes have left on loop devices which are now free.
func Sweep() (err error) {
	if os.Geteuid() != 0 {
		return nil // the devices are root's, whichever state directory is being cleaned
	}
	dirs, _ := filepath.Glob(sysBlock + "/loop*") // the pattern is valid
	for _, dir := range dirs {
		if _, attachedErr := os.Stat(filepath.Join(dir, "loop")); attachedErr == nil || !isBound(dir) {
			continue
		}
		for _, s := range settings {
			err = errors.Join(err, write(dir, s.file, s.usual))
		}
	}
	return err
}

func isBound(dir string) bool {
	for _, s := range settings {
		if value, _ := read(dir, s.file); value != s.bound { // a device may go at any time
			return false
		}
	}
	return true
}

func read(dir, file string) (int, error) {
	text, err := os.ReadFile(filepath.Join(dir, file))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

func write(dir, file string, value int) error {
	return os.WriteFile(filepath.Join(dir, file), []byte(strconv.Itoa(value)), 0)
}
