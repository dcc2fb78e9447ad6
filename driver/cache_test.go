package driver

import (
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestCacheBlock(t *testing.T) {
	d, err := configured(t, object{"cache": object{"unused_for": "2d", "max_images": "3GiB", "max_snapshots": "0", "max_boot": "5MiB"}})
	must(t, err)
	want := sandbox.Caches{UnusedFor: 48 * time.Hour, Images: 3 * plan.GiB, Snapshots: 1, Kernels: 5 * plan.MiB}
	if got := d.node.Load().Host.Caches.OrDefaults(); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	_, err = configured(t, object{"cache": object{"max_boot": "plenty"}})
	wantError(t, err, "cache: the limit on boot files")
}
