// Package sandbox spawns sandboxes, finds them again and recovers those that were lost. Each
// is run by a supervisor process, so a caller may die at any moment: all there is to know
// is in the sandbox's [Dir], and no process is ever identified by its number.
package sandbox

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

// DefaultStateDir is where a host keeps its sandboxes and images.
const DefaultStateDir = "/var/lib/paddock"

// A Host is the operator's settings for this machine. Empty fields have defaults.
type Host struct {
	StateDir string `json:"state_dir"`
	// UpstreamCA is a PEM file of authorities to trust besides the system's.
	UpstreamCA string `json:"upstream_ca,omitempty"`
	// UpstreamProxy is an HTTP proxy for all egress but that to NoProxy.
	UpstreamProxy string   `json:"upstream_proxy,omitempty"`
	NoProxy       []string `json:"no_proxy,omitempty"`
	// RegistryMirrors are entries for [image.ParseMirrors].
	RegistryMirrors []string `json:"registry_mirrors,omitempty"`

	// Kernel and CloudHypervisor are looked for in the usual places if they are empty.
	Kernel          string `json:"kernel,omitempty"`
	CloudHypervisor string `json:"cloud_hypervisor,omitempty"`
	// AlwaysBoot turns off the boot cache, from which VMs are restored instead of booted.
	AlwaysBoot bool `json:"always_boot,omitempty"`

	Caches  Caches  `json:"caches,omitzero"`
	Sharing Sharing `json:"sharing,omitzero"`
}

func (h Host) path(elem ...string) string {
	dir := cmp.Or(h.StateDir, DefaultStateDir)
	if abs, err := filepath.Abs(dir); err == nil {
		dir = abs
	}
	return filepath.Join(dir, filepath.Join(elem...))
}

// KernelCacheDir returns the cache of kernels, initramfs files, blank disks and embedded programs.
func (h Host) KernelCacheDir() string { return h.path("boot") }

// LedgerDir returns the directory that counts what tasks have spent, where Vault does not.
func (h Host) LedgerDir() string { return h.path("ledger") }

// ImagesDir returns the directory of the store of images.
func (h Host) ImagesDir() string { return h.path("images") }

// ReadUpstreamCA returns the certificates in UpstreamCA, or nil if that is unset.
func (h Host) ReadUpstreamCA() ([]byte, error) {
	if h.UpstreamCA == "" {
		return nil, nil
	}
	file, err := os.ReadFile(h.UpstreamCA)
	if err != nil {
		return nil, fmt.Errorf("upstream CA: %w", err)
	}
	certificates := pemcert.Only(file)
	if len(certificates) == 0 {
		return nil, fmt.Errorf("upstream CA: %s holds no PEM certificate", h.UpstreamCA)
	}
	return certificates, nil
}

// Images returns the host's store of images.
func (h Host) Images() (*image.Store, error) {
	mirrors, err := image.ParseMirrors(h.RegistryMirrors...)
	if err != nil {
		return nil, err
	}
	store := image.NewStore(h.ImagesDir())
	store.Mirrors = mirrors
	extra, err := h.ReadUpstreamCA()
	if extra == nil {
		return store, err
	}
	store.RootCAs, err = x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's certificates: %w", err)
	}
	store.RootCAs.AppendCertsFromPEM(extra)
	return store, nil
}

// Dir returns the state directory.
func (h Host) Dir() string { return h.path() }

// TaskRecordsDir returns the directory for the records of Nomad's tasks.
func (h Host) TaskRecordsDir() string { return h.path("records") }

// UnattendedRecordsDir returns the directory for the records of unattended sandboxes.
func (h Host) UnattendedRecordsDir() string { return h.path("kept") }

const maxIDLength = 64

var validID = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9_-]*$`)

func (h Host) dir(id string) (Dir, error) {
	if len(id) > maxIDLength || !validID.MatchString(id) {
		return "", fmt.Errorf("%q is not a sandbox ID", id)
	}
	return Dir(h.path("sandboxes", id)), nil
}

// Open finds a sandbox that is starting, running or ended. The error is
// fs.ErrNotExist if there is none.
func (h Host) Open(id string) (*Sandbox, error) {
	dir, err := h.dir(id)
	if err != nil {
		return nil, err
	}
	manifest, err := dir.ReadManifest()
	if err != nil {
		return nil, err
	}
	return &Sandbox{dir: dir, manifest: manifest}, nil
}

// List returns the sandboxes that have not been destroyed. It goes on past those
// that it cannot read.
func (h Host) List() ([]*Sandbox, error) { return h.listExcept(func(Dir) bool { return false }) }

// IDs returns those of the sandboxes that List would, and of any that are just being made. It reads none of them.
func (h Host) IDs() (ids []string) {
	entries, _ := os.ReadDir(h.path("sandboxes")) // there may be none yet
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	return ids
}

func (h Host) listExcept(skip func(Dir) bool) (sandboxes []*Sandbox, err error) {
	entries, err := os.ReadDir(h.path("sandboxes"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if skip(Dir(h.path("sandboxes", entry.Name()))) {
			continue
		}
		if s, openErr := h.Open(entry.Name()); openErr == nil {
			sandboxes = append(sandboxes, s)
		} else if !errors.Is(openErr, fs.ErrNotExist) {
			err = errors.Join(err, fmt.Errorf("%w; if nothing runs from that directory, remove it", openErr))
		}
	}
	return sandboxes, err
}
