package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	// KeyAttribute is the node attribute that holds the node's public key.
	KeyAttribute = "driver.paddock.record_key"
	// TrustedKeysVariable names the user's file of trusted keys, in place of the usual one.
	TrustedKeysVariable = "PADDOCK_TRUSTED_KEYS"

	systemTrustedKeys = "/etc/paddock/trusted_keys"
)

// ErrUnverified is the error for a record whose seal is by a key that is not trusted.
var ErrUnverified = errors.New(string(record.Unverified))

// KnownKeys returns the trust in the keys that are given, those in the files of trusted keys
// and, for the record of a Nomad task, those of the nodes of the cluster that the NOMAD_*
// variables name. It is safe for concurrent use.
func KnownKeys(ctx context.Context, keys ...record.PublicKey) (record.Trust, error) {
	return knownKeys(ctx, newAPI, keys)
}

// KnownKeys is the function of that name, but asks the client's cluster with the client's token.
func (c *Client) KnownKeys(ctx context.Context, keys ...record.PublicKey) (record.Trust, error) {
	cluster, ok := c.backend.(*cluster)
	if !ok {
		return KnownKeys(ctx, keys...)
	}
	return knownKeys(ctx, func() (*nomad.Client, error) { return cluster.api, nil }, keys)
}

func knownKeys(ctx context.Context, connect func() (*nomad.Client, error), keys []record.PublicKey) (record.Trust, error) {
	files := trustedKeyFiles()
	for _, path := range files {
		listed, err := readTrustedKeys(path)
		if err != nil {
			return nil, err
		}
		keys = slices.Concat(keys, listed)
	}
	var answers sync.Map // from a key to a function that asks Nomad once
	return func(key record.PublicKey, r record.Result) error {
		if slices.Contains(keys, key) {
			return nil
		}
		why := "that key is not known"
		if r.Labels[record.LabelAlloc] != "" {
			ask, _ := answers.LoadOrStore(key, sync.OnceValue(func() error { return findNodeKey(ctx, connect, key) }))
			err := ask.(func() error)()
			if err == nil {
				return nil
			}
			why += ": " + err.Error()
		}
		return fmt.Errorf("%s\nAnybody can seal a record. If `paddock audit key` prints that key on a machine that you trust, give it "+
			"with --key or add it to %s. For a run on this machine, give the --state-dir that it had", why, files[len(files)-1])
	}, nil
}

// trustedKeyFiles returns the system's file, and then the user's if the user has a place for one.
func trustedKeyFiles() []string {
	if path := os.Getenv(TrustedKeysVariable); path != "" {
		return []string{systemTrustedKeys, path}
	}
	dir, err := os.UserConfigDir()
	if err != nil {
		return []string{systemTrustedKeys}
	}
	return []string{systemTrustedKeys, filepath.Join(dir, "paddock", "trusted_keys")}
}

// readTrustedKeys reads a file with a key on each line, and comments after "#". A file that
// is missing, or that this user may not read, lists none.
func readTrustedKeys(path string) (keys []record.PublicKey, err error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read the trusted keys: %w", err)
	}
	for i, line := range strings.Split(strings.TrimPrefix(string(content), "\ufeff"), "\n") {
		text, _, _ := strings.Cut(line, "#")
		if strings.TrimSpace(text) == "" {
			continue
		}
		var key record.PublicKey
		if err := key.UnmarshalText([]byte(text)); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// findNodeKey returns nil if a node of the cluster advertises the key.
func findNodeKey(ctx context.Context, connect func() (*nomad.Client, error), key record.PublicKey) error {
	api, err := connect()
	if err != nil {
		return err
	}
	q := query(ctx, "")
	q.Filter = fmt.Sprintf("Attributes[%q] == %q", KeyAttribute, key)
	nodes, _, err := api.Nodes().List(q)
	if err != nil {
		return fmt.Errorf("the cluster's nodes cannot be listed: %w", explain(err, "node:read"))
	}
	// The list has no attributes, and trust should not rest on a filter that a proxy could drop.
	for _, stub := range nodes {
		node, _, err := api.Nodes().Info(stub.ID, query(ctx, ""))
		if err != nil {
			return fmt.Errorf("node %.8s cannot be read: %w", stub.ID, explain(err, "node:read"))
		}
		if node.Attributes[KeyAttribute] == key.String() {
			return nil
		}
	}
	return fmt.Errorf("no node of the Nomad at %s has it", api.Address())
}
