package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/node/export"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// recordsConfig is the plugin's records block.
type recordsConfig struct {
	KeepFor        string             `hcl:"keep_for,optional"`
	MaxSize        string             `hcl:"max_size,optional"`
	MetricsAddress string             `hcl:"metrics_address,optional"`
	S3             *export.S3Config   `hcl:"s3,block"`
	OTLP           *export.OTLPConfig `hcl:"otlp,block"`
}

// Records is the node's archive of records, with the sinks that the operator configured.
type Records struct {
	*retention.Archive
	host           sandbox.Host
	metrics        *export.Metrics // nil without an address
	metricsAddress string
}

// newRecords checks the configuration, and has no effect on the host.
func newRecords(c recordsConfig, host sandbox.Host, log hclog.Logger) (_ *Records, err error) {
	r := &Records{host: host, metricsAddress: c.MetricsAddress}
	config := retention.Config{Dir: filepath.Join(host.StateDir, "records"), Log: log, HasSandbox: func(id string) bool {
		_, err := host.Open(id)
		return !errors.Is(err, fs.ErrNotExist)
	}}
	if c.KeepFor != "" {
		if config.KeepFor, err = plan.ParseDuration(c.KeepFor); err != nil {
			return nil, fmt.Errorf("records.keep_for: %w", err)
		}
	}
	maxSize, err := plan.ParseSize(cmp.Or(c.MaxSize, "10GiB"))
	if err != nil {
		return nil, fmt.Errorf("records.max_size: %w", err)
	}
	config.MaxSize = int64(maxSize)

	if c.S3 != nil {
		s3, err := export.NewS3(*c.S3, host.ReadUpstreamCA)
		if err := cmp.Or(err, checkAbsolute("credentials_file", c.S3.CredentialsFile)); err != nil {
			return nil, fmt.Errorf("records.s3.%w", err)
		}
		config.Sinks = append(config.Sinks, s3)
	}
	if c.OTLP != nil {
		otlp, err := export.NewOTLP(*c.OTLP, host.ReadUpstreamCA)
		if err := cmp.Or(err, checkAbsolute("headers_file", c.OTLP.HeadersFile)); err != nil {
			return nil, fmt.Errorf("records.otlp.%w", err)
		}
		config.Sinks = append(config.Sinks, otlp)
	}
	if c.MetricsAddress != "" {
		if _, _, err := net.SplitHostPort(c.MetricsAddress); err != nil {
			return nil, fmt.Errorf(`records.metrics_address must be like "127.0.0.1:9464": %w`, err)
		}
		r.metrics = export.NewMetrics()
		config.Sinks = append(config.Sinks, r.metrics)
	}
	r.Archive = retention.New(config)
	return r, nil
}

// serve delivers records and answers for metrics until ctx ends.
func (r *Records) serve(ctx context.Context, log hclog.Logger) {
	if r.metrics != nil {
		// A port that is taken is no reason to run no tasks.
		go every(ctx, 5*time.Second, func() {
			if err := r.serveMetrics(ctx); ctx.Err() == nil {
				log.Warn("could not serve metrics", "error", err)
			}
		})
	}
	r.Run(ctx)
}

func (r *Records) serveMetrics(ctx context.Context) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, req *http.Request) {
		boxes, _ := r.host.List() // as many as can be read
		r.metrics.Serve(w, req, len(boxes), r.Stats())
	})
	server := &http.Server{Addr: r.metricsAddress, Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.ListenAndServe()
}
