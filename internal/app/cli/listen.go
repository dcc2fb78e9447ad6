package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
)

// listenOptions are the flags of commands that serve HTTP to the holders of API keys.
type listenOptions struct {
	addr, keyFile string
	tls           tlsFiles
}

func (o *listenOptions) declare(flags *pflag.FlagSet, defaultAddr string) {
	flags.StringVar(&o.addr, "listen", defaultAddr, "listen on `ADDR`")
	flags.StringVar(&o.keyFile, "api-key-file", "", "admit callers who have a key in `FILE`")
	flags.StringVar(&o.tls.cert, "tls-cert", "", "serve TLS with the certificate in `FILE`")
	flags.StringVar(&o.tls.key, "tls-key", "", "the key `FILE` for --tls-cert")
}

func (o *listenOptions) keys() (apikey.Keys, error) {
	if o.keyFile == "" {
		return nil, errors.New("callers must have a key: add --api-key-file, after `echo e2b_$(openssl rand -hex 20) > FILE`")
	}
	return apikey.Load(o.keyFile)
}

func newLog() *slog.Logger { return slog.New(slog.NewTextHandler(os.Stderr, nil)) }

// serve answers requests until ctx ends or the program is told to.
func (o *listenOptions) serve(ctx context.Context, handler http.Handler) error {
	if (o.tls.cert == "") != (o.tls.key == "") {
		return errors.New("--tls-cert and --tls-key go together")
	}
	certificates, _, err := o.tls.load()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	listener, err := net.Listen("tcp", o.addr)
	if err != nil {
		return err
	}
	log := newLog()
	if certificates != nil {
		listener = tls.NewListener(listener, &tls.Config{Certificates: certificates, NextProtos: []string{"h2", "http/1.1"}})
	} else if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		log.Warn("without --tls-cert, keys cross the network in the clear")
	}
	server := &http.Server{
		Handler: handler, MaxHeaderBytes: 64 << 10, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	defer server.Close()
	log.Info("listening", "addr", listener.Addr(), "tls", certificates != nil)

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		_ = server.Shutdown(grace) // streams never finish
		return nil
	}
}
