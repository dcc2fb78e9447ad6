package machine

import (
	"math"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
)

// boundAfter is how long a namespace machine is in use before its disks' queues are bounded. The
// kernel takes some tens of milliseconds to do that and again to undo it, which short tasks are spared.
const boundAfter = time.Second

// A diskShare keeps a namespace machine to its share of the host's disk. It holds the loop devices
// that the machine writes to, so that none goes back to the host with a bound. A VM's agent bounds its own disks.
type diskShare struct {
	devices []*os.File
	timer   *time.Timer
	// released is closed once the machine has exited, and the devices are given back.
	released chan struct{}
}

func newDiskShare() *diskShare {
	return &diskShare{timer: time.NewTimer(math.MaxInt64), released: make(chan struct{})}
}

// withLoop is the function of that name, for a file that the workload writes to.
func (s *diskShare) withLoop(path string, use func(device string) error) error {
	return withLoop(path, writeMode(path), func(device string) error {
		held, err := os.Open(device)
		if err != nil {
			return err
		}
		s.devices = append(s.devices, held)
		return use(device)
	})
}

// begin is called when the machine gets its task.
func (s *diskShare) begin() { s.timer.Reset(boundAfter) }

// enforce returns after exited is closed.
func (s *diskShare) enforce(exited <-chan struct{}) {
	defer close(s.released)
	defer closeAll(s.devices)
	select {
	case <-exited:
		return
	case <-s.timer.C:
	}
	var undos []func() error
	for _, device := range s.devices {
		undo, _ := blockqueue.Bound(device.Name()) // it fails if /sys is read-only, which the doctor reports
		undos = append(undos, undo)
	}
	<-exited
	for _, undo := range undos {
		_ = undo() // the next sweep tries again
	}
}
