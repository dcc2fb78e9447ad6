package cli

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/internal/node/policysource"
)

type admitOptions struct {
	policyPath, listen, nomad, nomadName string
	own, toNomad                         tlsFiles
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
	flags.StringVar(&o.own.cert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&o.own.key, "tls-key", "", "the key `FILE` for --tls-cert")
	flags.StringVar(&o.own.ca, "tls-client-ca", "", "require callers to have a certificate from an authority in `FILE`")
	flags.StringVar(&o.nomad, "nomad-addr", "http://127.0.0.1:4646", "the `URL` of a Nomad agent")
	flags.StringVar(&o.toNomad.ca, "nomad-ca", "", "trust the authorities in `FILE` for Nomad's certificate")
	flags.StringVar(&o.nomadName, "nomad-server-name", "", "expect `NAME` in Nomad's certificate, such as server.global.nomad")
	flags.StringVar(&o.toNomad.cert, "nomad-cert", "", "show Nomad the client certificate in `FILE`")
	flags.StringVar(&o.toNomad.key, "nomad-key", "", "the key `FILE` for --nomad-cert")
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	cmd.MarkFlagsRequiredTogether("nomad-cert", "nomad-key")
	return cmd
}

func (o *admitOptions) serve(cmd *cobra.Command) error {
	config, err := o.config()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	listener, err := o.listener(config.Log)
	if err != nil {
		return err
	}
	config.Log.Info("listening", "addr", listener.Addr(), "tls", o.own.cert != "", "nomad", config.Nomad, "warn_only", o.warnOnly)
	return admit.NewProxy(config).Serve(ctx, listener)
}

func (o *admitOptions) config() (config admit.Config, err error) {
	if o.policyPath == "" {
		return config, errors.New("add --policy with the nodes' policy file or directory")
	}
	source := policysource.New(o.policyPath)
	if _, err := source.Current(); err != nil {
		return config, err
	}
	nomad, err := url.Parse(strings.TrimSuffix(o.nomad, "/"))
	if err != nil || nomad.Scheme != "http" && nomad.Scheme != "https" || nomad.Host == "" || nomad.String() != nomad.Scheme+"://"+nomad.Host {
		return config, errors.New("--nomad-addr takes a scheme, a host and a port and no more, such as https://nomad.example:4646")
	}
	if nomad.Scheme == "http" && o.toNomad != (tlsFiles{}) {
		return config, errors.New("--nomad-ca and --nomad-cert need a --nomad-addr that starts with https://")
	}
	certificates, authorities, err := o.toNomad.load()
	config = admit.Config{
		Policy:   source.Current,
		Nomad:    nomad,
		TLS:      &tls.Config{RootCAs: authorities, ServerName: o.nomadName},
		WarnOnly: o.warnOnly,
		Rate:     int(o.rate),
		Log:      slog.New(slog.NewTextHandler(os.Stderr, nil)),
	}
	if certificates != nil {
		current := o.toNomad.renewing(certificates[0], config.Log)
		config.TLS.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current(), nil }
	}
	return config, err
}

func (o *admitOptions) listener(log *slog.Logger) (net.Listener, error) {
	certificates, authorities, err := o.own.load()
	switch {
	case err != nil:
		return nil, err
	case certificates == nil && authorities != nil:
		return nil, errors.New("--tls-client-ca needs --tls-cert and --tls-key")
	case certificates == nil:
		return net.Listen("tcp", o.listen)
	}
	current := o.own.renewing(certificates[0], log)
	config := &tls.Config{ClientCAs: authorities, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current(), nil }}
	if authorities != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return tls.Listen("tcp", o.listen, config)
}

// tlsFiles are the paths of PEM files. Any may be empty.
type tlsFiles struct{ cert, key, ca string }

func (f tlsFiles) load() (certificates []tls.Certificate, authorities *x509.CertPool, err error) {
	if f.cert != "" {
		pair, err := tls.LoadX509KeyPair(f.cert, f.key)
		if err != nil {
			return nil, nil, fmt.Errorf("read %s and %s: %w", f.cert, f.key, err)
		}
		certificates = append(certificates, pair)
	}
	if f.ca != "" {
		pem, err := os.ReadFile(f.ca)
		if err != nil {
			return nil, nil, err
		}
		if authorities = x509.NewCertPool(); !authorities.AppendCertsFromPEM(pem) {
			return nil, nil, fmt.Errorf("%s has no PEM certificate", f.ca)
		}
	}
	return certificates, authorities, nil
}
