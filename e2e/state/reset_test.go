//go:build e2e

package state

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// trial installs a package as a package manager would, and leaves all it can behind.
const trial = `set -e
mkdir -p /tmp/pkg/usr/local/bin /tmp/pkg/var/lib/pkg; cd /tmp/pkg
printf '#!/bin/sh\necho tool\n' > usr/local/bin/tool; chmod +x usr/local/bin/tool; echo tool > var/lib/pkg/status
tar c usr var | tar x -C /
echo left > /dev/shm/left; rm /bin/tac
setsid sleep 777d < /dev/null > /dev/null 2>&1 &
httpd -p 8080 -h /var/lib/pkg`

// traces lists what a trial has left.
const traces = `[ -e /tmp/pkg ] && echo file; [ -e /dev/shm/left ] && echo shm; [ -e /bin/tac ] || echo removal
/usr/local/bin/tool 2>/dev/null
ps | grep -q 'sleep 77[7]d' && echo process
wget -qO- http://127.0.0.1:8080/status >/dev/null 2>&1 && echo port; true`

func TestAResetLeavesNothingOfATrial(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		r := sh(t, isolation, waitForEver).Start().Await("ready")
		for round := range 2 {
			shell(t, r, trial)
			equal(t, "after the trial", strings.Join(strings.Fields(shell(t, r, traces)), " "), "file shm removal tool process port")
			if round == 1 {
				do(t, r, control.Pause, control.PauseRequest{ToDisk: true})
			}
			do(t, r, control.Reset, wire.None{})
			r.Await(strings.Repeat("ready\n", round+2))
			equal(t, "after the reset", shell(t, r, traces), "")
		}
		output, _ := r.Shell(t, "/bin/wget -O- http://refused.test/")
		equal(t, "the gateway answers", strings.Contains(output, "403"), true)

		must(t, r.Sandbox().Stop(t.Context(), 0, 1<<40))
		r.Expect(record.Exited, 143)
		equal(t, "resets in the record", strings.Count(history(r), "reset"), 2)
		equal(t, "audited after the resets", ran(r, "/bin/wget", "-O-", "http://refused.test/"), true)
		equal(t, "events lost", len(r.Events(record.TypeLost)), 0)
	})
}

func TestAResetRenewsNoLimit(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		r := sh(t, isolation, "head -c 600 /dev/zero; "+waitForEver, "--config", tempFile(t, "limits {\n output = \"1KiB\"\n}\n")).Start().Await("ready")
		describe := func() (d control.Description) {
			must(t, r.Sandbox().Connect(func(c *wire.Client) (err error) {
				d, err = control.Describe.Call(t.Context(), c, wire.None{})
				return err
			}))
			return d
		}
		began := describe().StartedAt
		_ = try(t, r, control.Reset, wire.None{}) // the sandbox may end before it answers
		result := r.Expect(record.OutputLimit, 137, "output limit")
		equal(t, "the time limit counts from the first start", result.StartedAt.Equal(began), true)
	})
}
