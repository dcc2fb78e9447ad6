package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// sharedCPUsInterval is how often the shared CPUs are read. They are polled because a
// user has only 128 inotify instances by default, and a node can have more supervisors.
const sharedCPUsInterval = time.Second

// followSharedCPUs keeps the sandbox on the CPUs of the cgroup that SharedCPUs names,
// from now until it ends.
func (s *supervisor) followSharedCPUs() error {
	if s.SharedCPUs == "" {
		return nil
	}
	shared, err := cgroup.At(s.SharedCPUs)
	if err != nil {
		return err
	}
	pinned, err := s.pinLike(shared, "")
	if err != nil {
		return err
	}
	go func() {
		for reported := false; s.sleep(sharedCPUsInterval); {
			var err error
			pinned, err = s.pinLike(shared, pinned)
			if err != nil && !reported && s.running.Err() == nil {
				s.notices.add("could not " + err.Error())
			}
			reported = err != nil
		}
	}()
	return nil
}

// pinLike gives the sandbox the CPUs of shared, unless it is pinned to them already. It
// returns the CPUs that the sandbox now has, or nothing after a failure.
func (s *supervisor) pinLike(shared cgroup.Group, pinned string) (string, error) {
	cpus, err := shared.CPUs()
	// Nomad has no such group if it manages no cgroups, and an empty one until it first writes it.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read the shared CPUs: %w", err)
	}
	if cpus == "" || cpus == pinned {
		return pinned, nil
	}
	// Version 1 refuses a parent fewer CPUs than its children have, so only they are pinned.
	groups := []cgroup.Group{s.groups.gateway, s.groups.machine}
	if !s.isVM() {
		groups = append(groups, s.groups.workload)
	}
	for _, group := range groups {
		if err := group.Pin(cpus); err != nil {
			return "", fmt.Errorf("move to the shared CPUs %s: %w", cpus, err)
		}
	}
	return cpus, nil
}
