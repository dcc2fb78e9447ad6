package client

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// The labels by which a sandbox on this machine is known.
const (
	labelName      = "paddock.name"
	labelNamespace = "paddock.namespace"
)

// A Preparer puts a request to the policy and returns its sandbox's configuration. The
// fleet adds the ID, the labels, the record and the image.
type Preparer func(context.Context, policy.Request) (sandbox.Config, error)

// Local returns the fleet of this machine. Prepare may be nil if nothing is to be started.
func Local(host sandbox.Host, prepare Preparer) *Fleet { return newFleet(local{host, prepare}) }

type local struct {
	host    sandbox.Host
	prepare Preparer
}

// id makes the host refuse a name that is taken. It depends on the state directory
// because IDs also name cgroups, which all of those share.
func (l local) id(namespace, name string) string {
	sum := sha256.Sum256([]byte(l.host.KeptDir() + "\x00" + namespace + "\x00" + name))
	return hex.EncodeToString(sum[:8])
}

// records returns the directory of the records of all that have had an ID, in order of name.
func (l local) records(id string) string { return filepath.Join(l.host.KeptDir(), id) }

func (l local) start(ctx context.Context, spec Spec) (Sandbox, error) {
	config, err := l.prepare(ctx, spec.Request)
	if err != nil {
		return Sandbox{}, err
	}
	config.ID, config.Role, config.Lifetime = l.id(spec.Namespace, spec.Name), sandbox.Task, sandbox.Unattended
	config.RecordDir = filepath.Join(l.records(config.ID), time.Now().UTC().Format("20060102T150405.000000000Z"))
	config.Labels = map[string]string{}
	maps.Copy(config.Labels, spec.Labels)
	config.Labels[labelName], config.Labels[labelNamespace] = spec.Name, spec.Namespace
	l.open(ctx, config.ID) // buries a namesake that was lost

	box, err := node.Node{Host: l.host}.Start(ctx, config, node.Options{})
	if errors.Is(err, fs.ErrExist) {
		return Sandbox{}, fmt.Errorf("%s: %w", spec.Name, ErrExists)
	} else if err != nil {
		return Sandbox{}, err
	}
	return identify(box.State().NewResult()), nil
}

func identify(r record.Result) Sandbox {
	return Sandbox{
		ID: r.ID, Name: cmp.Or(r.Labels[labelName], r.Labels["nomad.job"], r.ID),
		Namespace: cmp.Or(r.Labels[labelNamespace], r.Labels["nomad.namespace"], "default"),
		Image:     r.Plan.Image, Labels: r.Labels, CreatedAt: r.CreatedAt, Managed: r.Labels[labelName] != "",
	}
}

// open returns a sandbox that has not ended, or nil.
func (l local) open(ctx context.Context, id string) *sandbox.Sandbox {
	box, err := l.host.Open(id)
	if err != nil || !alive(ctx, box) {
		return nil
	}
	return box
}

// alive also cleans up after a managed sandbox whose supervisor died, since nobody else will.
func alive(ctx context.Context, box *sandbox.Sandbox) bool {
	if box.Alive() {
		return true
	}
	if box.State().Lifetime == sandbox.Unattended {
		_ = box.Destroy(ctx) // the next to look tries again
	}
	return false
}

func (l local) list(ctx context.Context, namespace string) (boxes []Sandbox, err error) {
	all, err := l.host.List()
	for _, box := range all {
		if found := identify(box.State().NewResult()); (namespace == "" || found.Namespace == namespace) && alive(ctx, box) {
			boxes = append(boxes, found)
		}
	}
	return boxes, err
}

func (l local) named(ctx context.Context, namespace, name string) (Sandbox, bool, error) {
	id := l.id(namespace, name)
	if box := l.open(ctx, id); box != nil {
		return identify(box.State().NewResult()), true, nil
	}
	dir, err := l.latestRecord(id)
	if err != nil {
		return Sandbox{}, false, nil
	}
	result, err := record.ReadResult(dir)
	return identify(result), false, err
}

func (l local) latestRecord(id string) (string, error) {
	kept, _ := os.ReadDir(l.records(id))
	if len(kept) == 0 {
		return "", fmt.Errorf("sandbox %s has left no record: %w", id, fs.ErrNotExist)
	}
	return filepath.Join(l.records(id), kept[len(kept)-1].Name()), nil
}

func (l local) dial(ctx context.Context, s Sandbox) (*wire.Client, error) {
	if box := l.open(ctx, s.ID); box != nil {
		return box.Dial()
	}
	return nil, ErrEnded
}

func (l local) stop(ctx context.Context, s Sandbox, grace time.Duration) error {
	if box := l.open(ctx, s.ID); box != nil {
		return box.Stop(ctx, stopSignal(grace), grace)
	}
	return nil
}

func (l local) forget(_ context.Context, s Sandbox) error { return os.RemoveAll(l.records(s.ID)) }

func (l local) record(_ context.Context, s Sandbox) (record.Files, error) {
	if box, err := l.host.Open(s.ID); err == nil {
		return record.Dir(box.RecordDir()), nil
	}
	dir, err := l.latestRecord(s.ID)
	return record.Dir(dir), err
}
