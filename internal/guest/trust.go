package guest

import (
	"bytes"
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/guest/keystore"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

const (
	// extraFile holds only the authorities that Paddock adds, and bundleFile the
	// image's too.
	extraFile  = "/run/paddock/ca.pem"
	bundleFile = "/run/paddock/ca-bundle.pem"
)

// trustVariables point the runtimes that bring their own authorities at ours.
var trustVariables = map[string]string{
	"SSL_CERT_FILE":                    bundleFile,
	"REQUESTS_CA_BUNDLE":               bundleFile,
	"CURL_CA_BUNDLE":                   bundleFile,
	"GIT_SSL_CAINFO":                   bundleFile,
	"AWS_CA_BUNDLE":                    bundleFile,
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundleFile,
	"CARGO_HTTP_CAINFO":                bundleFile,
	"HTTPLIB2_CA_CERTS":                bundleFile,
	"HEX_CACERTS_PATH":                 bundleFile,
	"NIX_SSL_CERT_FILE":                bundleFile,
	"DENO_CERT":                        extraFile,
	"NODE_EXTRA_CA_CERTS":              extraFile,
}

// imageRoots returns the image's own authorities, or nil. It runs in the workload's root.
func imageRoots() []byte {
	for _, path := range pemcert.Bundles() {
		if roots, _ := readFile(path); len(roots) > 0 {
			return roots
		}
	}
	return nil
}

func (srv *server) serveTrust(_ context.Context, extra []byte, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	fallback, err := io.ReadAll(s.Reader(wire.Stdin))
	if err != nil {
		return err
	}
	if err := srv.current().trust(extra, fallback); err != nil {
		return err
	}
	return s.Send(wire.None{})
}

// trust adds authorities to every store that the image has or names. It never
// takes one away.
func (w *workload) trust(extra, fallback []byte) error {
	authority, err := firstAuthority(extra)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	env := w.env
	w.env = withDefaults(withDefaults(env, trustVariables), map[string]string{"PLAYWRIGHT_FIREFOX_POLICIES_JSON": firefoxPolicies})

	err = w.inWorkloadRoot(func() error {
		if err := replaceFile(extraFile, extra); err != nil {
			return err
		}
		if err := w.addToStores(env, extra, fallback); err != nil {
			return err
		}
		writeBrowserPolicies(authority)
		return writeNSSDatabase(authority)
	})
	if err != nil {
		return err
	}
	// A user that cannot be assumed is reported when the command starts.
	_ = w.asUser("", func(*actingUser) error { addNSSModule(env["HOME"]); return nil })
	if w.seccomp.Privileged {
		return w.installRuncWrapper()
	}
	return nil
}

// addToStores runs in the workload's root, with w.mu held.
func (w *workload) addToStores(env map[string]string, extra, fallback []byte) error {
	if prepared := w.preparedBundles; prepared != nil {
		w.preparedBundles = nil // a clone's workload may have changed them
		return extendPreparedStores(env, extra, prepared)
	}
	bundle := withImageRoots(extra, fallback)
	if err := replaceFile(bundleFile, bundle); err != nil {
		return err
	}
	return extendStores(env, extra, bundle)
}

// withImageRoots returns extra after the image's authorities, or after fallback if it has none.
func withImageRoots(extra, fallback []byte) []byte { return joinPEM(imageRootsOr(fallback), extra) }

func imageRootsOr(fallback []byte) []byte {
	if roots := imageRoots(); roots != nil {
		return roots
	}
	return fallback
}

// hasRoots reports whether trust needs no fallback. It runs in the workload's root.
func (w *workload) hasRoots() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.preparedBundles != nil || imageRoots() != nil
}

// extendStores adds extra to the stores in the current root, and puts bundle where there is none.
func extendStores(env map[string]string, extra, bundle []byte) error {
	if err := extend(findBundles(env), extra, addToBundle); err != nil {
		return err
	}
	if err := extend(findKeystores(env), extra, addToKeystore); err != nil {
		return err
	}
	writeDefaultBundles(bundle)
	writeAnchors(extra)
	return nil
}

// extend replaces each readable store with what add makes of it.
func extend(paths []string, extra []byte, add func(store, extra []byte) []byte) error {
	for _, path := range paths {
		store, err := readFile(path)
		if err != nil {
			continue
		}
		if extended := add(store, extra); len(extended) > len(store) {
			if err := replaceFile(path, extended); err != nil {
				return err
			}
		}
	}
	return nil
}

func addToBundle(bundle, extra []byte) []byte {
	if bytes.Contains(bundle, extra) {
		return bundle
	}
	return joinPEM(bundle, extra)
}

// addToKeystore leaves alone a store that it cannot change: the task may never use it.
func addToKeystore(store, extra []byte) []byte {
	for block, rest := pem.Decode(extra); block != nil; block, rest = pem.Decode(rest) {
		if extended, err := keystore.Add(store, block.Bytes); err == nil {
			store = extended
		}
	}
	return store
}

// writeDefaultBundles puts a bundle at the default paths where the image has none, for
// programs that run with no environment. Paths that cannot be written are skipped.
func writeDefaultBundles(bundle []byte) {
	if _, err := os.Stat(systemBundle); err != nil {
		_ = replaceFile(systemBundle, bundle)
	}
	for _, path := range openSSLBundles {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err == nil {
			_ = os.Symlink(systemBundle, path)
		}
	}
}

// writeAnchors keeps the authorities trusted when the workload installs a package
// that rebuilds the stores. Paths that cannot be written are skipped.
func writeAnchors(extra []byte) {
	dirs := append(existing(otherAnchorDirs...), debianAnchorDir)
	n := 0
	for block, rest := pem.Decode(extra); block != nil; block, rest = pem.Decode(rest) {
		n++
		for _, dir := range dirs {
			_ = replaceFile(fmt.Sprintf("%s/paddock-%d.crt", dir, n), pem.EncodeToMemory(block))
		}
	}
}

func joinPEM(a, b []byte) []byte { return slices.Concat(a, []byte("\n"), b) }
