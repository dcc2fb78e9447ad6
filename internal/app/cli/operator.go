package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// keyVariable names the file of an operator's key, in place of --key.
const keyVariable = "PADDOCK_OPERATOR_KEY"

// operatorOptions are the flags of commands that an operator signs.
type operatorOptions struct {
	clientOptions
	keyFile string
}

func (o *operatorOptions) declare(flags *pflag.FlagSet) {
	o.clientOptions.declare(flags)
	flags.StringVar(&o.keyFile, "key", "", "with --nomad, sign as an operator with the SSH key in `FILE` (default: $"+keyVariable+")")
}

// withKey calls use with the operator's key, or with nil if there is none or none is needed.
func (o *operatorOptions) withKey(use func(ssh.Signer) error) error {
	path := o.keyFile
	if path == "" {
		path = os.Getenv(keyVariable)
	}
	if !o.nomad || path == "" {
		return use(nil)
	}
	return client.WithSigner(path, use)
}

// use is [clientOptions.use] that first signs in, if the caller is an operator.
func (o *operatorOptions) use(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	return o.withKey(func(key ssh.Signer) error {
		return o.clientOptions.use(ctx, ref, func(box *client.Sandbox) error { return o.signedIn(ctx, box, key, work) })
	})
}

// useOrEvidence is like use, but on a cluster an operator also gets the disk of a sandbox that ended in quarantine.
func (o *operatorOptions) useOrEvidence(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	return o.withKey(func(key ssh.Signer) error {
		if key == nil {
			return o.use(ctx, ref, work)
		}
		c, err := o.open()
		if err != nil {
			return err
		}
		defer c.Close()
		box, err := c.Find(ctx, o.searchNamespace(), ref)
		if errors.Is(err, client.ErrNotFound) {
			box, err = c.FindEvidence(ctx, o.searchNamespace(), ref)
		}
		if err != nil {
			return err
		}
		return o.signedIn(ctx, box, key, work)
	})
}

func (o *operatorOptions) signedIn(ctx context.Context, box *client.Sandbox, key ssh.Signer, work func(*client.Sandbox) error) error {
	if key == nil && o.nomad {
		return work(box)
	}
	// A sandbox of an earlier release has no sign-in, and work says best that one has ended.
	if err := box.SignIn(ctx, key); err != nil && !errors.Is(err, wire.Unsupported) && !errors.Is(err, wire.Ended) {
		return fmt.Errorf("sign in to %s: %w", printable.String(box.Name), err)
	}
	return work(box)
}
