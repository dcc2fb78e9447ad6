package guest

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

func (srv *server) servePrepareTrust(_ context.Context, _ wire.None, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	fallback, err := io.ReadAll(s.Reader(wire.Stdin))
	if err != nil {
		return err
	}
	w := srv.current()
	w.mu.Lock()
	defer w.mu.Unlock()
	err = w.inWorkloadRoot(func() (err error) {
		w.preparedBundles, err = prepareStores(fallback)
		return err
	})
	if err != nil {
		return err
	}
	// Otherwise each VM that is restored would write these files out.
	if err := syncRoot(); err != nil {
		return err
	}
	return s.Send(wire.None{})
}

// prepareStores does the part of [workload.trust] that is the same for every task. It returns the
// bundles that now lack only the sandbox's authorities. It runs in the workload's root.
func prepareStores(fallback []byte) (bundles []string, err error) {
	roots := imageRootsOr(fallback)
	if err := replaceFile(bundleFile, roots); err != nil {
		return nil, err
	}
	writeDefaultBundles(roots)
	for _, path := range existing(slices.Concat(pemcert.Bundles(), openSSLBundles, []string{bundleFile})...) {
		bundle, err := readFile(path)
		if err != nil {
			continue
		}
		// A file of our own can be appended to without a copy from the image.
		if err := replaceFile(path, bundle); err != nil {
			return nil, err
		}
		bundles = append(bundles, path)
	}
	dirs := []string{nssDir, debianAnchorDir, filepath.Dir(firefoxPolicies)}
	for _, path := range chromePolicies {
		dirs = append(dirs, filepath.Dir(path))
	}
	for _, dir := range dirs {
		_ = os.MkdirAll(dir, 0o755) // trust tries again, and knows whether it matters
	}
	return bundles, nil
}

// extendPreparedStores is [extendStores] after [prepareStores], with no workload in between.
func extendPreparedStores(env map[string]string, extra []byte, prepared []string) error {
	for _, path := range prepared {
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return err
		}
		_, err = f.Write(joinPEM(nil, extra))
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
	}
	others := slices.DeleteFunc(findBundles(env), func(path string) bool { return slices.Contains(prepared, path) })
	if err := extend(others, extra, addToBundle); err != nil {
		return err
	}
	if err := extend(findKeystores(env), extra, addToKeystore); err != nil {
		return err
	}
	writeAnchors(extra)
	return nil
}
