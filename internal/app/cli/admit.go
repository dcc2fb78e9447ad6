package cli

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/internal/app/httpserver"
	"github.com/paddock-sandbox/paddock/internal/node/policysource"
)

type admitOptions struct {
	policyPath, listen, nomad, nomadName string
	own, toNomad                         httpserver.TLSFiles
	warnOnly                             bool
	rate                                 uint16
}

func admitCommand() *cobra.Command {
	var o admitOptions
	cmd := &cobra.Command{
		Use:   "admit --policy FILE [--listen ADDR] [--nomad-addr URL]",
		Short: "Serve Nomad's API, refusing the jobs that the policy would",
		Long: `Pass Nomad's HTTP API through, for the nomad command and the UI, and check each job on its way.
Callers use their own ACL tokens. Changes to the policy apply without a restart.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.serve(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.policyPath, "policy", "", "the nodes' policy `FILE` or directory")
	flags.BoolVar(&o.warnOnly, "warn-only", false, "let refused jobs through, with warnings")
	flags.Uint16Var(&o.rate, "rate", 200, "let one address submit or start `N` jobs a second, or any number if 0")
	flags.StringVar(&o.listen, "listen", "127.0.0.1:4656", "listen on `ADDR`")
	flags.StringVar(&o.own.Cert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&o.own.Key, "tls-key", "", "the key `FILE` for --tls-cert")
	flags.StringVar(&o.own.CA, "tls-client-ca", "", "require callers to have a certificate from an authority in `FILE`")
	flags.StringVar(&o.nomad, "nomad-addr", "http://127.0.0.1:4646", "the `URL` of a Nomad agent")
	flags.StringVar(&o.toNomad.CA, "nomad-ca", "", "trust the authorities in `FILE` for Nomad's certificate")
	flags.StringVar(&o.nomadName, "nomad-server-name", "", "expect `NAME` in Nomad's certificate, such as server.global.nomad")
	flags.StringVar(&o.toNomad.Cert, "nomad-cert", "", "show Nomad the client certificate in `FILE`")
	flags.StringVar(&o.toNomad.Key, "nomad-key", "", "the key `FILE` for --nomad-cert")
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	cmd.MarkFlagsRequiredTogether("nomad-cert", "nomad-key")
	return cmd
}

func (o *admitOptions) serve(cmd *cobra.Command) error {
	if o.policyPath == "" {
		return errors.New("add --policy with the nodes' policy file or directory")
	}
	source := policysource.New(o.policyPath)
	if _, err := source.Current(); err != nil {
		return err
	}
	nomad, err := o.nomadURL()
	if err != nil {
		return err
	}
	log := newLog()
	toNomad, err := o.toNomad.ClientConfig(o.nomadName, log)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(cmd.Context())
	defer stop()
	listener, err := o.listener(log)
	if err != nil {
		return err
	}
	log.Info("listening", "addr", listener.Addr(), "tls", o.own.Cert != "", "nomad", nomad, "warn_only", o.warnOnly)
	proxy := admit.NewProxy(admit.Config{Policy: source.Current, Nomad: nomad, TLS: toNomad, WarnOnly: o.warnOnly, Rate: int(o.rate), Log: log})
	return proxy.Serve(ctx, listener)
}

func (o *admitOptions) nomadURL() (*url.URL, error) {
	nomad, err := url.Parse(strings.TrimSuffix(o.nomad, "/"))
	if err != nil || nomad.Scheme != "http" && nomad.Scheme != "https" || nomad.Host == "" || nomad.String() != nomad.Scheme+"://"+nomad.Host {
		return nil, errors.New("--nomad-addr takes a scheme, a host and a port and no more, such as https://nomad.example:4646")
	}
	if nomad.Scheme == "http" && o.toNomad != (httpserver.TLSFiles{}) {
		return nil, errors.New("--nomad-ca and --nomad-cert need a --nomad-addr that starts with https://")
	}
	return nomad, nil
}

func (o *admitOptions) listener(log *slog.Logger) (net.Listener, error) {
	if o.own.Cert == "" && o.own.CA != "" {
		return nil, errors.New("--tls-client-ca needs --tls-cert and --tls-key")
	}
	if o.own.Cert == "" {
		return net.Listen("tcp", o.listen)
	}
	config, err := o.own.ServerConfig(log)
	if err != nil {
		return nil, err
	}
	return tls.Listen("tcp", o.listen, config)
}
