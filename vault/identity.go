package vault

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"
)

// An Identity locates a task's workload identity, and says whose it must be.
type Identity struct {
	// File is the absolute path of the JWT. The job's author controls what is
	// below the directory named AllocID, so no link is followed from there on,
	// or anywhere in a path that has no such directory.
	File      string `json:"file"`
	AllocID   string `json:"alloc_id"`
	Namespace string `json:"namespace"`
	Task      string `json:"task"`
}

// Nomad rewrites the file in place, so a reader can find it empty or cut short.
const (
	rereadPause = 50 * time.Millisecond
	rereads     = 40
)

const identityBlock = `identity {
  name     = "paddock"
  aud      = ["paddock"]
  ttl      = "15m"
  file     = true
  filepath = "private/paddock.jwt"
}`

var errMalformed = errors.New("it is not a JWT")

// jwt returns the task's current identity.
func (id Identity) jwt(ctx context.Context) (string, error) {
	for attempt := 0; ; attempt++ {
		jwt, err := id.read()
		switch {
		case err == nil:
			return jwt, nil
		case errors.Is(err, fs.ErrNotExist):
			return "", fmt.Errorf("the task has no workload identity to log in to Vault with. Add this to the task:\n%s", identityBlock)
		case !errors.Is(err, errMalformed) || attempt == rereads:
			return "", fmt.Errorf("workload identity %s: %w", id.File, err)
		}
		if err := sleep(ctx, rereadPause); err != nil {
			return "", err
		}
	}
}

func (id Identity) read() (string, error) {
	jwt, err := id.readFile(id.File)
	if err != nil {
		return "", err
	}
	return jwt, id.checkClaims(jwt)
}

// readFile returns the text of a file in the allocation's directory.
func (id Identity) readFile(path string) (string, error) {
	f, err := id.open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := readRegular(f)
	return strings.TrimSpace(string(data)), err
}

// claimsOf returns what a JWT says, without verifying it. A struct would match
// keys in any case, as Vault does not.
func claimsOf(jwt string) (claims map[string]any, err error) {
	parts := strings.Split(jwt, ".")
	if len(parts) != 3 || parts[2] == "" {
		return nil, errMalformed
	}
	payload, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil {
		return nil, errMalformed
	}
	if err := json.Unmarshal(payload, &claims); err != nil {
		return nil, errMalformed
	}
	return claims, nil
}

// checkClaims refuses an identity that a template planted from another task.
// Vault verifies the signature, and with it these claims.
func (id Identity) checkClaims(jwt string) error {
	claims, err := claimsOf(jwt)
	if err != nil {
		return err
	}
	for _, want := range []struct{ claim, value string }{
		{"nomad_allocation_id", id.AllocID},
		{"nomad_namespace", id.Namespace},
		{"nomad_task", id.Task},
	} {
		if claims[want.claim] != want.value {
			return fmt.Errorf("it is not this task's: its %s is not %q. Remove whatever else writes that file", want.claim, want.value)
		}
	}
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
