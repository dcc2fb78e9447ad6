package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const recordHelp = `A RECORD is a directory, or ALLOC_ID[/TASK[/ATTEMPT]], which is fetched from its node
with the NOMAD_* variables. The start of an ID will do.`

// openRecord finds the record that an argument names, and says which attempt that is.
func openRecord(ctx context.Context, name string) (*client.Record, error) {
	found, err := client.OpenRecord(ctx, name)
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
	finding, err := files.Inspect(nil, visit)
	if err == nil && finding.Condition == record.Tampered {
		err = errors.New(finding.String())
	}
	if err != nil {
		return finding, fmt.Errorf("%s: %w", name, err)
	}
	return finding, nil
}

// A keyring is the value of --key.
type keyring []string

func (k *keyring) declare(flags *pflag.FlagSet) {
	flags.StringSliceVar((*[]string)(k), "key", nil, "accept only a seal by the public `KEY`; may be repeated (default: an allocation's node's)")
}

var errNoNodeKey = errors.New("the node's key is not known")

// expected returns the keys that may have sealed a record, or none if that is not known.
func (k keyring) expected(files *client.Record, flags *pflag.FlagSet) ([]record.PublicKey, error) {
	if files != nil && !flags.Changed("key") {
		keys, err := files.NodeKeys()
		if err != nil {
			return nil, fmt.Errorf("%w: %w, or give --key", errNoNodeKey, err)
		}
		return keys, nil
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
