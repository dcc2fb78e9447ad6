package local

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var _ client.VolumeStore = backend{}

func (b backend) Volumes(ctx context.Context, namespace string) (all []client.Volume, err error) {
	found, err := b.host.ListVolumes(ctx, namespace)
	for _, v := range found {
		all = append(all, client.Volume{Volume: v})
	}
	return all, err
}

func (b backend) RemoveVolume(ctx context.Context, v client.Volume) error {
	return b.host.RemoveVolume(ctx, v.Volume)
}

var _ client.SecretStore = backend{}

func (b backend) secretsFile(namespace, owner string) (string, error) {
	return filepath.Join(b.host.SecretsDir(), namespace, owner), errors.Join(plan.CheckName(namespace), plan.CheckName(owner))
}

func (b backend) Secrets(_ context.Context, namespace, owner string) (string, error) {
	path, err := b.secretsFile(namespace, owner)
	if err != nil {
		return "", err
	}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(text), err
}

func (b backend) UpdateSecrets(ctx context.Context, namespace, owner string, update func(string) (string, error)) error {
	path, err := b.secretsFile(namespace, owner)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	lock, err := flock.Open(ctx, filepath.Dir(path), flock.Exclusive)
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	text, err := b.Secrets(ctx, namespace, owner)
	if err != nil {
		return err
	}
	text, err = update(text)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(path, []byte(text), 0o600)
}
