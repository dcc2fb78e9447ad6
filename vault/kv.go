package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/paddock-sandbox/paddock/policy"
)

// A kvField reads one field of a secret in a KV engine of either version.
type kvField struct {
	policy.VaultSecret
	session *session

	// What the mount told us. It is asked again after any failure, in case the
	// engine was upgraded or moved.
	apiPath   string
	versioned bool
}

func (f *kvField) read(ctx context.Context) (Secret, error) {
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

func (f *kvField) fetch(ctx context.Context) (Secret, error) {
	if f.apiPath == "" {
		if err := f.locate(ctx); err != nil {
			return Secret{}, err
		}
	}
	data, err := f.session.read(ctx, f.apiPath)
	if hasStatus(err, http.StatusForbidden) {
		return Secret{}, fmt.Errorf("%w. Grant read on %s to %s", err, f.apiPath, f.session.principal())
	}
	if err != nil {
		return Secret{}, err
	}
	if f.versioned {
		data, _ = data["data"].(map[string]any) // null in a deleted version
	}
	if data == nil {
		return Secret{}, errors.New("there is no such secret in Vault, or it has been deleted")
	}
	field := fmt.Sprintf("its field %q", f.Field)
	switch value := data[f.Field].(type) {
	case string:
		return newSecret(field, value)
	case json.Number:
		return newSecret(field, value.String())
	case nil:
		return Secret{}, fmt.Errorf("it has no field %q", f.Field)
	}
	return Secret{}, fmt.Errorf("%s is not text", field)
}

// locate finds the secret's mount as `vault kv get` does. Any token with access
// to something in a mount may ask this.
func (f *kvField) locate(ctx context.Context) error {
	mount, err := f.session.read(ctx, "sys/internal/ui/mounts/"+f.Path)
	if hasStatus(err, http.StatusForbidden) {
		return fmt.Errorf("%w. A KV engine must be mounted there, and %s must be valid and able to read the secret", err, f.session.principal())
	}
	if err != nil {
		return err
	}
	prefix, _ := mount["path"].(string)
	key, inMount := strings.CutPrefix(f.Path, prefix)
	options, _ := mount["options"].(map[string]any)
	switch kind := mount["type"]; {
	case kind == nil:
		return errNotVault
	case kind != "kv" && kind != "generic":
		// Reading a dynamic engine every few seconds would issue a new secret each time.
		return fmt.Errorf("%q is a %q engine, and only KV is supported", prefix, kind)
	case !inMount:
		return fmt.Errorf("the path must name a secret under the mount %q", prefix)
	case options["version"] == "2":
		f.apiPath, f.versioned = prefix+"data/"+key, true
	default:
		f.apiPath = f.Path
	}
	return nil
}
