package driver

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestBadRecordsSettingIsNamed(t *testing.T) {
	for want, settings := range map[string]object{
		"records.keep_for":            {"keep_for": "a while"},
		"records.max_size":            {"max_size": "-1"},
		"records.metrics_address":     {"metrics_address": "9464"},
		"records.s3.url":              {"s3": object{"url": "s3://bucket"}},
		"records.s3.credentials_file": {"s3": object{"url": "https://s3.test", "credentials_file": "keys"}},
		"records.otlp.url":            {"otlp": object{"url": "https://user:password@otel.test"}},
	} {
		_, err := configured(t, object{"records": settings})
		wantError(t, err, want)
	}
}

func TestDamagedKeyMakesTheNodeUnhealthy(t *testing.T) {
	testenv.NeedRoot(t)
	state := t.TempDir()
	must(t, os.WriteFile(filepath.Join(state, "node.key"), nil, 0o600))
	d, err := configured(t, object{"state_dir": state})
	must(t, err)
	got := d.node.Load().fingerprint(service.PolicyStatus{Usable: true}, nil)
	if got.GetHealth() != pb.FingerprintResponse_UNHEALTHY || !strings.Contains(got.GetHealthDescription(), "node.key") {
		t.Errorf("the fingerprint is %v", got)
	}
}
