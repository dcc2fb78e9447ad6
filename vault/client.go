package vault

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/hashicorp/vault/api"
)

// requestTimeout bounds one call to Vault, with its retries.
const requestTimeout = 10 * time.Second

// environment is held while a client is made, which may change the process's variables.
var environment sync.Mutex

func (c Config) address() string {
	return cmp.Or(c.Address, os.Getenv(api.EnvVaultAgentAddr), os.Getenv(api.EnvVaultAddress))
}

// IsConfigured reports whether the caller's variables name a Vault.
func IsConfigured() bool { return Config{}.address() != "" }

func (c Config) mount() string {
	return cmp.Or(strings.TrimPrefix(strings.Trim(c.Mount, "/"), "auth/"), defaultMount)
}

func newClient(config Config) (*api.Client, error) {
	environment.Lock()
	defer environment.Unlock()
	if config.Identity != nil {
		defer hideVaultVariables()()
	}

	address := config.address()
	switch u, err := url.Parse(address); {
	case address == "" && config.Identity != nil:
		return nil, errors.New(`this node has no Vault: the operator must add vault { address = "https://..." } to the plugin's config`)
	case address == "":
		return nil, errors.New("its secret or its budget is kept in Vault, and VAULT_ADDR is not set")
	case err != nil || u.User != nil || u.Scheme != "https" && u.Scheme != "http" && u.Scheme != "unix":
		return nil, errors.New("write Vault's address as a URL with no user, such as https://vault.example:8200")
	}

	c := api.DefaultConfig()
	if c.Error != nil {
		return nil, fmt.Errorf("read the VAULT_* variables: %w", c.Error)
	}
	c.Address, c.AgentAddress = address, ""
	c.Timeout, c.MinRetryWait, c.MaxRetryWait = requestTimeout, 100*time.Millisecond, 200*time.Millisecond
	c.CheckRetry = checkRetry
	settings := &api.TLSConfig{CACert: config.CACert, ClientCert: config.ClientCert, ClientKey: config.ClientKey, TLSServerName: config.TLSServerName}
	if err := c.ConfigureTLS(settings); err != nil {
		return nil, fmt.Errorf("load the certificates for Vault: %w", err)
	}
	client, err := api.NewClient(c)
	if err != nil {
		return nil, fmt.Errorf("set up the Vault client: %w", err)
	}
	client.SetWrappingLookupFunc(func(_, _ string) string { return "" }) // or each request reads VAULT_WRAP_TTL
	if config.Namespace != "" {
		client.SetNamespace(config.Namespace)
	}
	return client, nil
}

// hideVaultVariables unsets VAULT_* until the result is called. A Nomad agent's
// own settings must not reach a task's client, and api.NewClient reads them,
// and fails on a bad one, whatever configuration it is given.
func hideVaultVariables() (restore func()) {
	hidden := map[string]string{}
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "VAULT_") {
			hidden[name] = value
			os.Unsetenv(name)
		}
	}
	return func() {
		for name, value := range hidden {
			os.Setenv(name, value)
		}
	}
}

// useCallersToken finds the token where the vault command would.
func useCallersToken(client *api.Client) error {
	if token := strings.TrimSpace(client.Token()); token != "" {
		client.SetToken(token)
		return nil
	}
	if home, err := os.UserHomeDir(); err == nil {
		if token, err := fromFile(filepath.Join(home, ".vault-token")); err == nil {
			client.SetToken(token.Reveal())
			return nil
		}
	}
	return errors.New("its secret or its budget is kept in Vault, and there is no token: set VAULT_TOKEN, or run `vault login`")
}

// A responseError is an error status from Vault, with text that is safe to show.
type responseError struct {
	status int
	text   string
}

func (r responseError) Error() string { return fmt.Sprintf("Vault answered %d: %s", r.status, r.text) }

func hasStatus(err error, status int) bool {
	r, ok := errors.AsType[responseError](err)
	return ok && r.status == status
}

// sanitize rebuilds an error from the client as one line. Whatever answers at
// Vault's address may repeat what it was sent, so sent lists what to cut out.
func sanitize(err error, sent ...string) error {
	clean := func(text string) string {
		for _, secret := range sent {
			if secret != "" {
				text = strings.ReplaceAll(text, secret, redacted)
			}
		}
		words := strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || r == '*' || !unicode.IsPrint(r) })
		return fmt.Sprintf("%.400s", strings.Join(words, " "))
	}
	response, answered := errors.AsType[*api.ResponseError](err)
	transport, unreachable := errors.AsType[*url.Error](err)
	_, broken := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, context.Canceled):
		return context.Canceled
	case errors.Is(err, context.DeadlineExceeded):
		return outage{error: fmt.Errorf("no answer from Vault: %w", context.DeadlineExceeded), uncertain: true}
	case answered && (response.RawError || len(response.Errors) == 0):
		return statusError(response.StatusCode, http.StatusText(response.StatusCode), false)
	case answered:
		return statusError(response.StatusCode, clean(strings.Join(response.Errors, "; ")), true)
	case unreachable:
		return connectionError(transport.Err, clean(transport.Err.Error()))
	case broken, errors.Is(err, io.ErrUnexpectedEOF):
		return connectionError(err, "its reply was cut short")
	}
	// A decoder's complaint can quote the reply, and the reply may hold the secret.
	return errNotVault
}

var errNotVault = errors.New("the reply is not Vault's: check its address, and whether that is http or https")
