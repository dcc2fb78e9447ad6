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

// A keyFlag is the value of --key.
type keyFlag struct {
	flags *pflag.FlagSet
	texts []string
}

func (k *keyFlag) declare(flags *pflag.FlagSet) {
	k.flags = flags
	flags.StringSliceVar(&k.texts, "key", nil, "accept only a seal by the public `KEY`; may be repeated (default: an allocation's node's)")
}

// given returns the keys on the command line.
func (k *keyFlag) given() ([]record.PublicKey, error) {
	if k.flags.Changed("key") && len(k.texts) == 0 { // as from a variable that is not set
		return nil, errors.New("--key is empty; give what `paddock audit key` prints on the node")
	}
	keys := make([]record.PublicKey, len(k.texts))
	for i, text := range k.texts {
		if err := keys[i].UnmarshalText([]byte(text)); err != nil {
			return nil, fmt.Errorf("--key: %w", err)
		}
	}
	return keys, nil
}

// open returns a record, and the keys that may have sealed it: those given, or else its Nomad
// node's. If the node's key cannot be read, that is an error if needed, and otherwise a warning.
func (k *keyFlag) open(ctx context.Context, name string, needed bool) (*client.Record, []record.PublicKey, error) {
	found, err := openRecord(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	if k.flags.Changed("key") {
		keys, err := k.given()
		return found, keys, err
	}
	keys, err := found.NodeKeys()
	if err != nil {
		err = fmt.Errorf("the node's key is not known: %w, or give --key", err)
		if needed {
			return nil, nil, err
		}
		sayError(err)
	}
	return found, keys, nil
}
