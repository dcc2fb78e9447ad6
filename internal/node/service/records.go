package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/export"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/node/search"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// recordsConfig is the plugin's records block.
type recordsConfig struct {
	KeepFor        string                `hcl:"keep_for,optional"`
	MaxSize        string                `hcl:"max_size,optional"`
	MetricsAddress string                `hcl:"metrics_address,optional"`
	S3             *export.S3Config      `hcl:"s3,block"`
	OTLP           *export.OTLPConfig    `hcl:"otlp,block"`
	Webhook        *export.WebhookConfig `hcl:"webhook,block"`
}

// configureRecords makes the record store and its sinks, and has no effect on the host.
func (s *Service) configureRecords(c recordsConfig) (err error) {
	config := retention.Config{Dir: s.Host.TaskRecordsDir(), Log: s.log, HasSandbox: func(id string) bool {
		_, err := s.Host.Open(id)
		return !errors.Is(err, fs.ErrNotExist)
	}}
	config.IsEvidence = func(dir string) bool { return s.Host.Holds().CheckEvidence(dir) != nil }
	config.KeepFor = node.KeepRecordsFor
	if c.KeepFor != "" {
		config.KeepFor, err = plan.ParseDuration(c.KeepFor)
		if err != nil {
			return fmt.Errorf("records.keep_for: %w", err)
		}
	}
	maxSize, err := plan.ParseSize(cmp.Or(c.MaxSize, "10GiB"))
	if err != nil {
		return fmt.Errorf("records.max_size: %w", err)
	}
	config.MaxSize = int64(maxSize)

	if c.S3 != nil {
		s3, err := export.NewS3(*c.S3, s.Host.ReadUpstreamCA)
		if err != nil {
			return fmt.Errorf("records.s3.%w", err)
		}
		if err := checkAbsolute("credentials_file", c.S3.CredentialsFile); err != nil {
			return fmt.Errorf("records.s3.%w", err)
		}
		config.Sinks = append(config.Sinks, s3)
	}
	if c.OTLP != nil {
		otlp, err := export.NewOTLP(*c.OTLP, s.Host.ReadUpstreamCA)
		if err != nil {
			return fmt.Errorf("records.otlp.%w", err)
		}
		if err := checkAbsolute("headers_file", c.OTLP.HeadersFile); err != nil {
			return fmt.Errorf("records.otlp.%w", err)
		}
		config.Sinks = append(config.Sinks, otlp)
	}
	if c.Webhook != nil {
		webhook, err := export.NewWebhook(*c.Webhook, s.Host.ReadUpstreamCA)
		if err != nil {
			return fmt.Errorf("records.webhook.%w", err)
		}
		if err := checkAbsolute("secret_file", c.Webhook.SecretFile); err != nil {
			return fmt.Errorf("records.webhook.%w", err)
		}
		config.Sinks = append(config.Sinks, webhook)
	}
	if c.MetricsAddress != "" {
		if _, _, err := net.SplitHostPort(c.MetricsAddress); err != nil {
			return fmt.Errorf(`records.metrics_address must be like "127.0.0.1:9464": %w`, err)
		}
		s.metrics, s.metricsAddress = export.NewMetrics(), c.MetricsAddress
		config.Sinks = append(config.Sinks, s.metrics)
	}
	config.Caches = []retention.Sink{search.Indexer{}}
	s.Records, s.searcher = retention.New(config), &search.Searcher{Host: s.Host}
	return nil
}

func (s *Service) serveMetrics(ctx context.Context) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, req *http.Request) {
		boxes, _ := s.Host.List() // as many as can be read
		s.metrics.Serve(w, req, len(boxes), s.Records.Stats())
	})
	server := &http.Server{Addr: s.metricsAddress, Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.ListenAndServe()
}
