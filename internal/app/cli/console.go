package cli

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/console"
)

type consoleOptions struct {
	operatorOptions
	listen  listenOptions
	domain  string
	batches []string
}

func consoleCommand() *cobra.Command {
	var o consoleOptions
	cmd := &cobra.Command{
		Use:   "console [--listen ADDR] [--nomad] [flags]",
		Short: "Serve a web page for finding, watching and containing sandboxes",
		Long: `Serve a web page for this machine or a cluster, and print a link that signs you in as yourself.
On a cluster with ACLs, others sign in with their own Nomad tokens. A console that is shared,
with --nomad and --domain, prints no such link, and never uses its own token or any key.`,
		Example: "  sudo paddock console\n  paddock console --nomad --key ~/.ssh/id_ed25519.pub",
		Args:    cobra.NoArgs,
		RunE:    o.run,
	}
	flags := cmd.Flags()
	o.clientOptions.declare(flags)
	o.listen.declareAddress(flags, "127.0.0.1:4682")
	flags.StringVar(&o.keyFile, "key", "", "sign orders and approvals with the SSH key in `FILE` (default: $"+keyVariable+")")
	flags.StringVar(&o.domain, "domain", "", "serve other machines as `DOMAIN`, with previews at *.DOMAIN")
	flags.StringArrayVar(&o.batches, "batch", nil, "besides your latest batches, show the one whose --out is `DIR`")
	return cmd
}

func (o *consoleOptions) run(cmd *cobra.Command, _ []string) error {
	if strings.ContainsAny(o.domain, ":/*") {
		return fmt.Errorf("--domain %q must be only a host's name, such as console.example.com", o.domain)
	}
	c, err := o.open()
	if err != nil {
		return err
	}
	defer c.Close()
	config := console.Config{OnNomad: o.nomad, Namespace: o.searchNamespace(), Domain: strings.ToLower(o.domain)}
	if !o.nomad {
		config.Keys = (&trustOptions{host: o.host}).ownKeys()
	}
	if !o.nomad || o.domain == "" {
		config.Owner = &console.Owner{Secret: rand.Text(), Client: c, KeyFile: cmp.Or(o.keyFile, os.Getenv(keyVariable)), Batches: o.batches}
	} else if o.keyFile != "" || len(o.batches) > 0 {
		return errors.New("a shared console has no owner, so it takes neither --key nor --batch: leave out those, or --domain")
	}
	return o.listen.serveAt(cmd.Context(), func(addr *net.TCPAddr) (http.Handler, error) {
		if !addr.IP.IsLoopback() && (o.domain == "" || o.listen.tls.Cert == "") {
			return nil, fmt.Errorf("other machines can reach %s, and would send their tokens to it: add --domain, --tls-cert and --tls-key, or listen on 127.0.0.1", o.listen.addr)
		}
		link := url.URL{Scheme: "http", Host: net.JoinHostPort(cmp.Or(config.Domain, addr.IP.String()), strconv.Itoa(addr.Port)), Path: "/"}
		if o.listen.tls.Cert != "" {
			link.Scheme = "https"
		}
		if config.Owner != nil {
			link.Fragment = "secret=" + config.Owner.Secret
		}
		fmt.Fprintln(cmd.OutOrStdout(), link.String())
		return console.New(config), nil
	})
}
