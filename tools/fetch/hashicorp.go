package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-version"
	"github.com/hashicorp/hc-install/product"
	"github.com/hashicorp/hc-install/releases"
)

// hashicorp is a site of signed releases. The zero value is HashiCorp's own, with its key.
type hashicorp struct {
	url, publicKey string
}

// install puts a release in dir, once its checksum and the signature on that are verified.
func (h hashicorp) install(ctx context.Context, dir, name, release string) error {
	v, err := version.NewVersion(release)
	if err != nil {
		return err
	}
	// The archive is unpacked in place, with its licence, so keep that out of dir.
	stage, err := os.MkdirTemp(dir, "."+name+".")
	if err != nil {
		return err
	}
	defer os.RemoveAll(stage)
	source := releases.ExactVersion{
		Product:          product.Product{Name: name, BinaryName: func() string { return name }},
		Version:          v,
		InstallDir:       stage,
		Timeout:          30 * time.Minute, // Vault is well over 100 MB
		ApiBaseURL:       h.url,
		ArmoredPublicKey: h.publicKey,
	}
	path, err := source.Install(ctx)
	if errors.Is(err, fs.ErrNotExist) {
		// hc-install 0.10 rightly unpacks no bad archive, but then loses the reason.
		err = fmt.Errorf("the archive was cut short or does not match its signed checksum: %w", err)
	}
	if err != nil {
		return fmt.Errorf("download %s %s: %w", name, release, err)
	}
	if err := os.Chmod(path, 0o755); err != nil {
		return err
	}
	return os.Rename(path, filepath.Join(dir, name))
}
