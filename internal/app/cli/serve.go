package cli

import (
	"cmp"
	"context"
	"sync"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/e2b"
)

// serveTimeout is the timeout of a server's sandboxes when there is no policy to set one.
// Callers give them a shorter expiry, and extend that.
const serveTimeout = "24h"

type serveOptions struct {
	startOptions
	listen            listenOptions
	templates, domain string
	warm              int
}

func serveCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve --api-key-file FILE [--listen ADDR] [--nomad] [flags] [-- COMMAND [ARG]...]",
		Short: "Serve sandboxes to the E2B SDKs",
		Long: `Serve E2B's API. Callers set E2B_API_URL and E2B_SANDBOX_URL to this server, and E2B_API_KEY.

With --image, run's flags describe the template "base". They also apply when a caller
names an image. Sandboxes outlive the server, and the next one finds them.`,
		Example: "  paddock serve --api-key-file keys --image python:3.13 --allow @pypi --warm 4",
		RunE:    o.run,
	}
	flags := cmd.Flags()
	o.listen.declare(flags, "127.0.0.1:4680")
	flags.StringVar(&o.templates, "templates", "", "read templates from `PATH`, a file or a directory")
	flags.IntVar(&o.warm, "warm", 0, "keep `N` sandboxes of the base template ready")
	flags.StringVar(&o.domain, "domain", "", "tell callers that ports are at PORT-ID.`DOMAIN`, which must resolve to this server")
	o.host.declareSpares(flags)
	o.declare(flags)
	o.imageOptional = true
	return cmd
}

func (o *serveOptions) run(cmd *cobra.Command, argv []string) error {
	keys, err := o.listen.keys()
	if err != nil {
		return err
	}
	c, base, err := o.open(cmd.Flags(), argv)
	if err != nil {
		return err
	}
	defer c.Close()
	if !o.nomad && o.policyPath == "" {
		base.Spec.Limits.Timeout = cmp.Or(base.Spec.Limits.Timeout, serveTimeout)
	}
	for _, key := range keys {
		key.Namespace = cmp.Or(key.Namespace, base.Namespace)
	}
	templates, err := e2b.LoadTemplates(o.templates, base, o.warm)
	if err != nil {
		return err
	}
	c.Watch(cmd.Context())
	server, err := e2b.New(cmd.Context(), e2b.Config{Client: c, Keys: keys, Base: base, Templates: templates, PolicyPath: o.policyPath, Domain: o.domain, Log: newLog()})
	if err != nil {
		return err
	}

	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	running.Go(func() { server.Run(ctx) })
	return o.listen.serve(ctx, server)
}
