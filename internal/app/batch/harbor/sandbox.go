package harbor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// lease is how long a sandbox outlives a batch that is killed.
	lease       = 2 * time.Minute
	stopTimeout = time.Minute
)

// A sandbox is a running environment, which lasts only while it is renewed.
type sandbox struct {
	*client.Sandbox
	environment
	// guest is the first connection, and no later one: a trial that has lost it cannot tell what it missed.
	guest interact.Client
	// services runs commands and copies files, here or in Docker's containers.
	services
	// vars are given to every command of the main service.
	vars        map[string]string
	credentials []plan.Credential
	isolation   plan.Isolation
	// recordDir is where its record is copied to.
	recordDir    string
	stopRenewing func()
	ended        bool
}

// sized returns the batch's request with an environment's limits. A timeout of 0 is none.
func (b *Backend) sized(e environment, timeout time.Duration) policy.Request {
	r, preset := b.Request, b.Agent.Preset.Request
	r.CPUs, r.Memory = cmp.Or(e.cpus, r.CPUs, preset.CPUs), cmp.Or(e.memory, r.Memory, preset.Memory)
	limits := *cmp.Or(r.Spec.Limits, new(policy.LimitsSpec))
	limits.Timeout = "none"
	if timeout > 0 {
		limits.Timeout = max(timeout, time.Second).String()
	}
	if e.disk > 0 {
		limits.Disk = fmt.Sprintf("%dMiB", e.disk/plan.MiB)
	}
	r.Env, r.Spec.Limits, r.Spec.Command, r.Spec.Args = nil, &limits, "", nil
	return r
}

// merged returns the batch's egress with a preset's hosts and rules.
func merged(own, preset *policy.EgressSpec) *policy.EgressSpec {
	all := *cmp.Or(own, new(policy.EgressSpec))
	if preset != nil {
		all.Allow, all.Rules, all.Deny = slices.Concat(all.Allow, preset.Allow), slices.Concat(all.Rules, preset.Rules), slices.Concat(all.Deny, preset.Deny)
	}
	return &all
}

// start returns a sandbox in which nothing has run yet. The caller ends it.
func (b *Backend) start(ctx context.Context, spec client.Spec, labels map[string]string) (*sandbox, error) {
	spec.Name = b.prefix + client.NewName()[:8]
	box, err := b.client.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	s := &sandbox{Sandbox: box, stopRenewing: stop}
	renewal := control.Amendment{Expiry: &control.Expiry{After: lease}}
	go func() {
		for tick := time.Tick(lease / 6); ; {
			select {
			case <-tick:
				_, _ = box.Amend(renewing, renewal) // the next may succeed
			case <-renewing.Done():
				return
			}
		}
	}()
	s.guest, err = box.Guest(ctx)
	if err == nil {
		var d control.Description
		d, err = box.Amend(ctx, control.Amendment{Labels: labels, Expiry: renewal.Expiry})
		s.credentials, s.isolation = d.Plan.Credentials, d.Plan.Isolation
	}
	if err != nil {
		s.remove()
		return nil, fmt.Errorf("reach the sandbox: %w", err)
	}
	return s, nil
}

func (s *sandbox) label(ctx context.Context, name, value string) error {
	_, err := s.Amend(ctx, control.Amendment{Labels: map[string]string{name: value}})
	return err
}

// setNetwork also resets the connections that n rules out.
func (s *sandbox) setNetwork(ctx context.Context, n network) error {
	if err := s.SetNetwork(ctx, plan.Network{Restricted: n.restricted, Allow: n.hosts}); err != nil {
		// This is never the agent's doing, so it is not wrapped.
		return errors.New("set the network: " + err.Error())
	}
	return nil
}

// end stops the sandbox and copies its record, unless that has been done.
func (s *sandbox) end(ctx context.Context) error {
	if s.ended {
		return nil
	}
	s.ended = true
	defer s.remove()
	if err := s.Stop(ctx, time.Second); err != nil {
		return fmt.Errorf("stop the sandbox: %w", err)
	}
	kept, err := s.Record(ctx)
	if err != nil {
		return fmt.Errorf("find the sandbox's record: %w", err)
	}
	result, err := kept.Result()
	if err != nil {
		return fmt.Errorf("read the sandbox's record: %w", err)
	}
	for _, file := range result.Files() {
		if err := s.keep(file.Path, func(w io.Writer) error { return record.CopyFile(w, kept, file) }); err != nil {
			return err
		}
	}
	for _, name := range record.Parts() {
		if err := s.keep(name, func(w io.Writer) error {
			part, err := kept.Open(name, 0)
			if err != nil {
				return err
			}
			defer part.Close()
			_, err = io.Copy(w, part)
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

// keep writes a file of the record's copy.
func (s *sandbox) keep(name string, write func(io.Writer) error) error {
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%.100q is not a file in a record", name)
	}
	path := filepath.Join(s.recordDir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(write(file), file.Close()); err != nil {
		return fmt.Errorf("copy the record's %s: %w", name, err)
	}
	return nil
}

// remove can be repeated. The backend's Close tries again if it fails, and reports.
func (s *sandbox) remove() {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	s.stopRenewing()
	_ = s.Remove(ctx)
	s.Disconnect()
}
