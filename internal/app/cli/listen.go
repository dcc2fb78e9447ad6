package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/httpserver"
)

// listenOptions are the flags of commands that serve HTTP to the holders of API keys.
type listenOptions struct {
	addr, keyFile string
	tls           httpserver.TLSFiles
}

func (o *listenOptions) declare(flags *pflag.FlagSet, defaultAddr string) {
	o.declareAddress(flags, defaultAddr)
	flags.StringVar(&o.keyFile, "api-key-file", "", "admit callers who have a key in `FILE`")
}

func (o *listenOptions) declareAddress(flags *pflag.FlagSet, defaultAddr string) {
	flags.StringVar(&o.addr, "listen", defaultAddr, "listen on `ADDR`")
	flags.StringVar(&o.tls.Cert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&o.tls.Key, "tls-key", "", "the key `FILE` for --tls-cert")
}

func (o *listenOptions) keys() (apikey.Keys, error) {
	if o.keyFile == "" {
		return nil, errors.New("callers must have a key: add --api-key-file, after `echo e2b_$(openssl rand -hex 20) > FILE`")
	}
	return apikey.Load(o.keyFile)
}

// serve answers requests until ctx ends or the program is told to.
func (o *listenOptions) serve(ctx context.Context, handler http.Handler) error {
	return o.serveAt(ctx, func(*net.TCPAddr) (http.Handler, error) { return handler, nil })
}

// serveAt is serve for a handler that depends on the address that it has got.
func (o *listenOptions) serveAt(ctx context.Context, handlerAt func(*net.TCPAddr) (http.Handler, error)) error {
	if (o.tls.Cert == "") != (o.tls.Key == "") {
		return errors.New("--tls-cert and --tls-key go together")
	}
	ctx, stop := untilInterrupted(ctx)
	defer stop()
	listener, err := net.Listen("tcp", o.addr)
	if err != nil {
		return err
	}
	defer listener.Close()
	handler, err := handlerAt(listener.Addr().(*net.TCPAddr))
	if err != nil {
		return err
	}
	log := newLog()
	if o.tls.Cert != "" {
		config, err := o.tls.ServerConfig(log)
		if err != nil {
			return err
		}
		config.NextProtos = []string{"h2", "http/1.1"}
		listener = tls.NewListener(listener, config)
	} else if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		log.Warn("without --tls-cert, keys cross the network in the clear")
	}
	log.Info("listening", "addr", listener.Addr(), "tls", o.tls.Cert != "")
	return httpserver.Serve(ctx, &http.Server{
		Handler: handler, MaxHeaderBytes: 64 << 10, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}, listener)
}
