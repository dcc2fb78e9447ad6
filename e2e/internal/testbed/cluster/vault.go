package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	vault "github.com/hashicorp/vault/api"
)

// vaultAddress is where the testbed's Vault listens.
const vaultAddress = "http://127.0.0.1:8200"

// A Vault is a running server that keeps everything in memory. It has a KV
// version 2 engine at secret/.
type Vault struct {
	*vault.Client // holds the root token
	daemon        *daemon
}

// StartVault starts a Vault that logs to a file in dir. Flags are added to `vault server`'s.
func StartVault(ctx context.Context, dir, listen string, flags ...string) (*Vault, error) {
	client, err := vault.NewClient(&vault.Config{Address: vaultAddress})
	if err != nil {
		return nil, err
	}
	client.SetToken(rand.Text())
	ready := func() error {
		// The engine comes last, and refuses requests at first.
		if config, err := client.Logical().ReadWithContext(ctx, "secret/config"); config == nil {
			return errors.Join(errors.New("no KV engine yet"), err)
		}
		return nil
	}
	args := []string{"server", "-dev", "-dev-no-store-token", "-dev-listen-address=" + listen + ":8200", "-dev-root-token-id=" + client.Token()}
	d, err := startDaemon(ctx, nil, filepath.Join(dir, "vault.log"), ready, "vault", append(args, flags...)...)
	if err != nil {
		return nil, err
	}
	return &Vault{client, d}, nil
}

// Run runs a shell script as Vault's administrator, with more variables in its environment.
func (v *Vault) Run(ctx context.Context, script string, env ...string) error {
	cmd := exec.CommandContext(ctx, "sh", "-c", script)
	cmd.Env = append(os.Environ(), "VAULT_ADDR="+vaultAddress, "VAULT_TOKEN="+v.Token(), "NOMAD_ADDR="+serverAddress)
	cmd.Env = append(cmd.Env, env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("set up Vault: %w: %s", err, strings.TrimSpace(string(out)))
	}
	return nil
}

// Logins returns how many tokens are alive besides the root token.
func (v *Vault) Logins(ctx context.Context) (int, error) {
	list, err := v.Logical().ListWithContext(ctx, "auth/token/accessors")
	if err != nil {
		return 0, err
	}
	accessors, _ := list.Data["keys"].([]any)
	return len(accessors) - 1, nil
}

// unsealKey matches the line on which a development server gives its key.
var unsealKey = regexp.MustCompile(`Unseal Key: (\S+)`)

// Unseal undoes Sys().Seal.
func (v *Vault) Unseal(ctx context.Context) error {
	log, err := os.ReadFile(v.daemon.log)
	key := unsealKey.FindSubmatch(log)
	if key == nil {
		return errors.Join(errors.New("no unseal key is in Vault's log"), err)
	}
	_, err = v.Sys().UnsealWithContext(ctx, string(key[1]))
	return err
}

func (v *Vault) close() { v.daemon.stop(syscall.SIGTERM) }
