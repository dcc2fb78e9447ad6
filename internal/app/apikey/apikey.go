// Package apikey reads the file of keys that callers of Paddock's servers must show.
//
// Each line is a secret, and then any of its settings as NAME=VALUE. A # starts a comment.
package apikey

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	maxFileSize = 1 << 20
	maxKeys     = 1000

	defaultMaxSandboxes = 20
	defaultMaxSnapshots = 100
	defaultMaxVolumes   = 10
	defaultRate         = 500
)

// A Key is one caller's identity and allowance.
type Key struct {
	// Name owns the key's sandboxes, so a new secret under the same name keeps them.
	Name string
	// Namespace is empty if the file leaves it to the server.
	Namespace    string
	MaxSandboxes int
	MaxSnapshots int
	MaxVolumes   int
	// PublicPorts permits sandboxes whose ports take requests from anybody.
	PublicPorts bool

	digest                 [sha256.Size]byte // of the secret
	limiter, publicLimiter *rate.Limiter
}

// Allow counts a request, and reports whether it is within the key's rate.
func (k *Key) Allow() bool { return k.limiter.Allow() }

// AllowPublic is Allow for a request to a public port. Those are counted apart, so that
// strangers cannot use up the key's own rate.
func (k *Key) AllowPublic() bool { return k.publicLimiter.Allow() }

// Token returns a secret for one purpose, which only this key gives.
func (k *Key) Token(purpose string) string {
	mac := hmac.New(sha256.New, k.digest[:])
	mac.Write([]byte(purpose))
	return hex.EncodeToString(mac.Sum(nil))
}

// Keys are those of one file.
type Keys []*Key

// Find returns the key that has a secret.
func (keys Keys) Find(secret string) (*Key, bool) {
	digest := sha256.Sum256([]byte(secret))
	for _, key := range keys {
		if hmac.Equal(key.digest[:], digest[:]) {
			return key, true
		}
	}
	return nil, false
}

// Load reads a file of keys.
func Load(path string) (Keys, error) {
	text, err := policy.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the API keys: %w", err)
	}
	return Parse(path, text)
}

// Parse reads the content of such a file. Its errors quote none of it.
func Parse(filename string, text []byte) (keys Keys, err error) {
	if len(text) > maxFileSize {
		return nil, fmt.Errorf("%s: the file is larger than the limit of %s", filename, plan.Size(maxFileSize))
	}
	lines := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(bom.Decode(text)))
	for i, line := range strings.Split(lines, "\n") {
		fields := strings.Fields(comment.ReplaceAllString(line, ""))
		if len(fields) == 0 {
			continue
		}
		key, err := parseKey(fields[0], fields[1:])
		if err == nil {
			err = keys.checkNew(key)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", filename, i+1, err)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no key: %s", filename, howToMake)
	}
	return keys, nil
}

const howToMake = "make one with `echo e2b_$(openssl rand -hex 20)`"

var (
	comment      = regexp.MustCompile(`(^|\s)#.*`)
	secretSyntax = regexp.MustCompile(`^[\w.~+/-]+=*$`)
	nameSyntax   = regexp.MustCompile(`^[a-zA-Z0-9][\w.-]*$`)
)

func parseKey(secret string, settings []string) (*Key, error) {
	if len(secret) < 16 || len(secret) > 256 || !secretSyntax.MatchString(secret) {
		return nil, errors.New("a line starts with a secret of 16 to 256 letters, digits and ._~+/-: " + howToMake)
	}
	key := &Key{digest: sha256.Sum256([]byte(secret)), MaxSandboxes: defaultMaxSandboxes, MaxSnapshots: defaultMaxSnapshots, MaxVolumes: defaultMaxVolumes}
	key.Name = "key-" + key.Token("name")[:12]
	perSecond := defaultRate
	texts := map[string]*string{"name": &key.Name, "namespace": &key.Namespace}
	numbers := map[string]*int{"max_sandboxes": &key.MaxSandboxes, "max_snapshots": &key.MaxSnapshots, "max_volumes": &key.MaxVolumes, "requests_per_second": &perSecond}
	switches := map[string]*bool{"public_ports": &key.PublicPorts}

	for i, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		value = strings.Trim(value, `"`)
		switch n, err := strconv.Atoi(value); {
		case texts[name] != nil && len(value) < 64 && nameSyntax.MatchString(value):
			*texts[name] = value
		case texts[name] != nil:
			return nil, fmt.Errorf("%s takes up to 63 letters, digits, dots, hyphens and underscores", name)
		case numbers[name] != nil && err == nil && 0 < n && n <= 1e6:
			*numbers[name] = n
		case numbers[name] != nil:
			return nil, fmt.Errorf("%s takes a number from 1 to 1000000", name)
		case switches[name] != nil && (value == "true" || value == "false"):
			*switches[name] = value == "true"
		case switches[name] != nil:
			return nil, fmt.Errorf("%s takes true or false", name)
		default:
			return nil, fmt.Errorf("setting %d is repeated, or is not one of name=, namespace=, max_sandboxes=, max_snapshots=, max_volumes=, requests_per_second= and public_ports=", i+1)
		}
		delete(texts, name)
		delete(numbers, name)
		delete(switches, name)
	}
	key.limiter = rate.NewLimiter(rate.Limit(perSecond), 2*perSecond)
	key.publicLimiter = rate.NewLimiter(rate.Limit(perSecond), 2*perSecond)
	return key, nil
}

func (keys Keys) checkNew(key *Key) error {
	if len(keys) == maxKeys {
		return fmt.Errorf("there are more keys than the limit of %d", maxKeys)
	}
	for _, other := range keys {
		if other.digest == key.digest || other.Name == key.Name {
			return errors.New("an earlier key has the same secret or name")
		}
	}
	return nil
}
