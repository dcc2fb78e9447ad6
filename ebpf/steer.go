package ebpf

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf/link"
)

// Steering is in force until it is closed.
type Steering struct {
	objects steerObjects
	link    link.Link
}

// Steer hands every new TCP connection in a network namespace to listener, which
// belongs to that namespace. The local address of an accepted socket is the one
// that the client dialled.
func Steer(namespace, listener *os.File) (*Steering, error) {
	s := new(Steering)
	if err := loadSteerObjects(&s.objects, nil); err != nil {
		return nil, fmt.Errorf("load eBPF steering: %w", err)
	}
	err := s.objects.PaddockGateway.Put(uint32(0), uint64(listener.Fd()))
	if err == nil {
		s.link, err = link.AttachNetNs(int(namespace.Fd()), s.objects.PaddockSteer)
	}
	if err != nil {
		_ = s.objects.Close()
		return nil, fmt.Errorf("attach eBPF steering: %w", err)
	}
	return s, nil
}

// Close ends the steering.
func (s *Steering) Close() error { return errors.Join(s.link.Close(), s.objects.Close()) }
