//go:build e2e

package egress_test

import (
	"encoding/base64"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// This is here because the image with the runtimes is.
func TestRuntimesFindTheirLimits(t *testing.T) {
	eachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		b := start(t, isolation, toolsImage(t), "--memory", "400MiB", "--cpus", "1")
		b.ok(t, `cd /sys/fs/cgroup; test $(cat memory.max memory/memory.limit_in_bytes 2>/dev/null || true) -lt $((400 << 20))`)
		b.ok(t, `node -e 'const limit = process.constrainedMemory(); console.log("node:", limit > 0 && limit < 400 << 20)'`, "node: true")
		// Python's own count is the machine's, as under Docker. Libraries such as joblib read these files too.
		b.ok(t, `cd /sys/fs/cgroup; python3 -c 'import os
files = filter(os.path.exists, ["cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
quota, period = " ".join(open(name).read() for name in files).split() or ["max", ""]
print("python:", os.cpu_count() if quota == "max" else int(quota) / int(period), "CPUs")' | sed 's/\.0//'`, "python: 1 CPUs")
		// Go never goes below two processors for a quota. It keeps the file open, and here waits at a pipe.
		b.ok(t, `mkfifo /tmp/env; GOENV=/tmp/env go version & exec 3>/tmp/env; ls -l /proc/$!/fd >/tmp/open; kill $!
			test $(nproc) = 1 || grep -E 'cpu.(max|cfs_quota_us)' /tmp/open`)
		class := base64.StdEncoding.EncodeToString([]byte(javaClass(t, "Limits")))
		b.ok(t, "cd /tmp; echo "+class+" | base64 -d >Limits.class; java Limits", "java: 1 true")
	})
}
