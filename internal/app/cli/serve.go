package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/e2b"
	"github.com/paddock-sandbox/paddock/policy"
)

// serveTimeout is the timeout of a server's sandboxes where no policy could have a view.
// Their callers give them shorter lives, and extend those.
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
		RunE: func(cmd *cobra.Command, argv []string) error {
			config, err := o.config(cmd.Flags(), argv)
			if err != nil {
				return err
			}
			defer config.Client.Close()
			server, err := e2b.New(cmd.Context(), config)
			if err != nil {
				return err
			}
			var running sync.WaitGroup
			defer running.Wait()
			ctx, cancel := context.WithCancel(cmd.Context())
			defer cancel()
			running.Go(func() { server.Run(ctx) })
			return o.listen.serve(ctx, server)
		},
	}
	flags := cmd.Flags()
	o.listen.declare(flags, "127.0.0.1:4680")
	flags.StringVar(&o.templates, "templates", "", "read templates from `PATH`, a file or a directory")
	flags.IntVar(&o.warm, "warm", 0, "keep `N` sandboxes of the base template ready")
	flags.StringVar(&o.domain, "domain", "", "tell callers that ports are at PORT-ID.`DOMAIN`, which must resolve to this server")
	o.declare(flags)
	o.imageOptional = true
	return cmd
}

func (o *serveOptions) config(flags *pflag.FlagSet, argv []string) (config e2b.Config, err error) {
	config = e2b.Config{Domain: o.domain, Log: newLog()}
	if config.Keys, err = o.listen.keys(); err != nil {
		return config, err
	}
	if config.Client, err = o.open(flags); err != nil {
		return config, err
	}
	if config.Base, err = o.toRequest(flags, argv); err != nil {
		return config, err
	}
	if !o.nomad && o.policyPath == "" {
		config.Base.Spec.Limits.Timeout = cmp.Or(config.Base.Spec.Limits.Timeout, serveTimeout)
	}
	for _, key := range config.Keys {
		key.Namespace = cmp.Or(key.Namespace, config.Base.Namespace)
	}
	config.Templates, err = o.loadTemplates(config.Base)
	return config, err
}

func (o *serveOptions) loadTemplates(base policy.Request) (templates []policy.Template, err error) {
	if o.templates != "" {
		if templates, err = policy.LoadTemplates(o.templates); err != nil {
			return nil, err
		}
	}
	for i := range templates {
		completeTemplate(&templates[i].Request, base)
	}
	switch hasBase := base.Spec.Image != "" || base.Spec.Snapshot != ""; {
	case o.warm < 0 || o.warm > policy.MaxWarm:
		return nil, fmt.Errorf("--warm takes a number from 0 to %d", policy.MaxWarm)
	case !hasBase && o.warm > 0:
		return nil, errors.New("--warm needs --image; a template in a file has its own warm setting")
	case hasBase && slices.ContainsFunc(templates, func(t policy.Template) bool { return t.Name == e2b.BaseTemplate }):
		return nil, fmt.Errorf("both %s and the flags describe the template %q: leave out --image", o.templates, e2b.BaseTemplate)
	case hasBase:
		templates = append(templates, policy.Template{Name: e2b.BaseTemplate, Warm: o.warm, Request: base})
	}
	return templates, nil
}

// completeTemplate gives a template the operator's standing, and what it leaves out of
// the flags' isolation, CPUs, memory and timeout.
func completeTemplate(r *policy.Request, base policy.Request) {
	r.Operator, r.AllowPrivate, r.DefaultIsolation = base.Operator, base.AllowPrivate, base.DefaultIsolation
	r.CPUs, r.Memory = cmp.Or(r.CPUs, base.CPUs), cmp.Or(r.Memory, base.Memory)
	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, base.Spec.Isolation)
	r.Spec.Limits = cmp.Or(r.Spec.Limits, new(policy.LimitsSpec))
	r.Spec.Limits.Timeout = cmp.Or(r.Spec.Limits.Timeout, base.Spec.Limits.Timeout)
}
