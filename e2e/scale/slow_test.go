//go:build e2e && slow

package scale_test

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
)

func TestSlowCostAt5000Allocations(t *testing.T) {
	w := newWorld(t)
	first := w.serve()
	w.logUse("empty", first, 0)
	compare(w, first, size{100, 1}, size{5000, 50})
	w.logUse("with a stream to each sandbox", first, 5000)

	first.kill()
	second := w.serve()
	t.Logf("the start of a server: %d requests, %d bytes", second.requests.Load(), second.bytes.Load())
	w.logUse("with a server that has just started", second, 0)
}

// logUse logs the memory and the descriptors of Nomad's server and of a `paddock serve`, once
// Nomad has closed all but so many streams.
func (w *world) logUse(when string, server *program, streams int) {
	eventually(w.t, func() error {
		open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", w.ServerPID()))
		if len(open) > streams+200 {
			return fmt.Errorf("the server has %d descriptors for %d streams", len(open), streams)
		}
		return err
	})
	number := func(text []byte, name string) int {
		n, err := strconv.Atoi(string(regexp.MustCompile(name + `\s*(\d+)`).FindSubmatch(text)[1]))
		must(w.t, err)
		return n
	}
	use := func(pid int) string {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		must(w.t, err)
		descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		must(w.t, err)
		return fmt.Sprintf("%d MiB resident and %d descriptors", number(status, "RssAnon:")>>10, len(descriptors))
	}
	reply, err := w.Raw().Response("/v1/agent/pprof/heap", &nomad.QueryOptions{Params: map[string]string{"debug": "1", "gc": "1"}})
	must(w.t, err)
	defer reply.Close()
	profile, err := io.ReadAll(reply)
	must(w.t, err)
	w.t.Logf("%s: Nomad has %d MiB of live heap, %d MiB of stacks, %s; serve has %s",
		when, number(profile, "# HeapAlloc =")>>20, number(profile, "# Stack =")>>20, use(w.ServerPID()), use(server.cmd.Process.Pid))
}
