package vault

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const mountsPath = "sys/internal/ui/mounts/"

// A kvSecret reads a secret that has no lease: one in a KV engine of either version, or at
// any other path that can be read again and again, such as that of a database's static role.
type kvSecret struct {
	plan.VaultSecret
	session *session

	// What the mount told us. It is asked again after any failure, in case the
	// engine was upgraded or moved.
	apiPath   string
	versioned bool
}

func (f *kvSecret) read(ctx context.Context) (Secret, error) {
	secret, err := f.fetch(ctx)
	if err == nil {
		return secret, nil
	}
	if f.versioned && strings.Contains(f.apiPath, "/data/data/") {
		err = fmt.Errorf(`%w. Write the path as "vault kv get" takes it, without data/`, err)
	}
	f.apiPath, f.versioned = "", false
	return Secret{}, fmt.Errorf("read %s: %w", f.Path, err)
}

func (f *kvSecret) fetch(ctx context.Context) (Secret, error) {
	if f.apiPath == "" {
		if err := f.locate(ctx); err != nil {
			return Secret{}, err
		}
	}
	reply, err := f.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) { return vault.ReadWithContext(ctx, f.apiPath) })
	if hasStatus(err, http.StatusMethodNotAllowed) {
		return Secret{}, fmt.Errorf(`%w. If "vault write" gives the secret, add dynamic = "write" to the vault block`, err)
	}
	if hasStatus(err, http.StatusForbidden) {
		return Secret{}, fmt.Errorf("%w. Grant read on %s to %s", err, f.apiPath, f.session.principal())
	}
	if err != nil {
		return Secret{}, err
	}
	var data map[string]any
	if reply != nil {
		data = reply.Data
	}
	if reply != nil && reply.LeaseID != "" { // reading it every few seconds would issue a new secret each time
		return Secret{}, errors.New(`it comes with a lease: add dynamic = "read" to the vault block`)
	}
	if f.versioned {
		data, _ = data["data"].(map[string]any) // null in a deleted version
	}
	if data == nil {
		return Secret{}, errors.New("there is no such secret in Vault, or it has been deleted")
	}
	return secretFromFields(data, f.Fields)
}

// locate finds the secret's mount as `vault kv get` does. Any token with access
// to something in a mount may ask this.
func (f *kvSecret) locate(ctx context.Context) error {
	mount, err := f.session.read(ctx, mountsPath+f.Path)
	if hasStatus(err, http.StatusForbidden) {
		return fmt.Errorf("%w. An engine must be mounted there, and %s must be valid and able to read the secret", err, f.session.principal())
	}
	if err != nil {
		return err
	}
	f.apiPath, f.versioned, err = kvPath(mount, f.Path)
	return err
}

// kvPath returns where the API has a secret, given what Vault says of its mount.
func kvPath(mount map[string]any, path string) (apiPath string, versioned bool, err error) {
	prefix, _ := mount["path"].(string)
	key, inMount := strings.CutPrefix(path, prefix)
	options, _ := mount["options"].(map[string]any)
	switch kind := mount["type"]; {
	case kind == nil:
		return "", false, errNotVault
	case !inMount:
		return "", false, fmt.Errorf("the path must name a secret under the mount %q", prefix)
	case (kind == "kv" || kind == "generic") && options["version"] == "2":
		return prefix + "data/" + key, true, nil
	}
	return path, false, nil
}
