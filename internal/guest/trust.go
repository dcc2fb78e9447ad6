package guest

import (
	"bytes"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/pemcert"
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
	"NODE_EXTRA_CA_CERTS":              extraFile,
}

// imageRoots returns the image's own authorities, or nil. It runs inside.
func imageRoots() []byte {
	for _, path := range pemcert.Bundles() {
		if roots, _ := readFile(path); len(roots) > 0 {
			return roots
		}
	}
	return nil
}

// trust adds authorities to every bundle that the image has or names. It never
// takes one away.
func (w *workload) trust(req api.TrustRequest) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	bundles := pemcert.Bundles()
	for name := range trustVariables {
		if path := w.env[name]; path != "" {
			bundles = append(bundles, path)
		}
	}
	w.env = withDefaults(w.env, trustVariables)

	return w.inside(func() error {
		roots := imageRoots()
		if roots == nil {
			roots = req.Roots
		}
		if err := replaceFile(extraFile, req.Extra); err != nil {
			return err
		}
		if err := replaceFile(bundleFile, joinPEM(roots, req.Extra)); err != nil {
			return err
		}
		for _, path := range bundles {
			if err := extendBundle(path, req.Extra); err != nil {
				return err
			}
		}
		return nil
	})
}

// extendBundle adds certificates to the bundle at path, if there is one.
func extendBundle(path string, extra []byte) error {
	path, _ = filepath.EvalSymlinks(path)
	if bundle, _ := readFile(path); bundle != nil && !bytes.Contains(bundle, extra) {
		return replaceFile(path, joinPEM(bundle, extra))
	}
	return nil
}

func joinPEM(a, b []byte) []byte { return slices.Concat(a, []byte("\n"), b) }
