package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client/fetch"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const recordHelp = `A RECORD is a directory, or ALLOC_ID[/TASK[/ATTEMPT]], which is fetched from its node
with the NOMAD_* variables. The start of an ID will do.`

// openRecord finds the record that an argument names. What exists on this machine
// comes before an allocation.
func openRecord(ctx context.Context, name string) (record.Files, error) {
	info, err := os.Stat(name)
	ref, isRef := fetch.ParseRef(name)
	switch {
	case err == nil && info.IsDir():
		return record.Dir(name), nil
	case err == nil && slices.Contains(record.Parts(), filepath.Base(name)):
		return record.Dir(filepath.Dir(name)), nil
	case err == nil:
		return nil, fmt.Errorf("%s is not a record: give the directory that holds %s", name, record.AuditFile)
	case !isRef:
		return nil, fmt.Errorf("%w, and it is not an allocation's ID", err)
	}
	found, err := fetch.Find(ctx, ref)
	if err != nil {
		return nil, err
	}
	if found.Attempts > 1 && found.String() != name {
		say(fmt.Sprintf("reading %s, of %d attempts", found, found.Attempts))
	}
	return found, nil
}

// readRecord visits the events of a record that may be unsealed, but not tampered with.
func readRecord(ctx context.Context, name string, visit func(record.Event)) (record.Finding, error) {
	files, err := openRecord(ctx, name)
	if err != nil {
		return record.Finding{}, err
	}
	finding, err := inspect(files, nil, visit)
	if err == nil && finding.Condition == record.Tampered {
		err = errors.New(finding.String())
	}
	if err != nil {
		return finding, fmt.Errorf("%s: %w", name, err)
	}
	return finding, nil
}

// inspect is [record.Inspect], with a check that an allocation's record is its own.
func inspect(files record.Files, keys []record.PublicKey, visit func(record.Event)) (record.Finding, error) {
	f, err := record.Inspect(files, keys, visit)
	if fetched, ok := files.(*fetch.Record); ok && f.Condition == record.Intact {
		if err := fetched.CheckOwner(*f.Result); err != nil {
			f.Condition, f.Reason, f.Trusted = record.Tampered, err.Error(), false
		}
	}
	return f, err
}

// A keyring is the value of --key.
type keyring []string

func (k *keyring) declare(flags *pflag.FlagSet) {
	flags.StringSliceVar((*[]string)(k), "key", nil, "accept only a seal by the public `KEY`; may be repeated (default: an allocation's node's)")
}

var errNoNodeKey = errors.New("the node's key is not known")

// expected returns the keys that may have sealed a record, or none if that is not known.
func (k keyring) expected(files record.Files, flags *pflag.FlagSet) ([]record.PublicKey, error) {
	if fetched, ok := files.(*fetch.Record); ok && !flags.Changed("key") {
		key, err := fetched.NodeKey()
		if err != nil {
			return nil, fmt.Errorf("%w: %w, or give --key", errNoNodeKey, err)
		}
		return []record.PublicKey{key}, nil
	}
	if flags.Changed("key") && len(k) == 0 { // as from a variable that is not set
		return nil, errors.New("--key is empty; give what `paddock audit key` prints on the node")
	}
	keys := make([]record.PublicKey, len(k))
	for i, text := range k {
		if err := keys[i].UnmarshalText([]byte(text)); err != nil {
			return nil, fmt.Errorf("--key: %w", err)
		}
	}
	return keys, nil
}
