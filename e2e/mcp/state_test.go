//go:build e2e

package mcp_test

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/venue"
)

func TestSnapshotStartsAnotherSession(t *testing.T) {
	v := venue.Local(t)
	first := start(t, v, busybox(t))
	first.sh(t, "echo saved >/mark").ok()
	_, name, _ := strings.Cut(first.call(t, "snapshot", args{}).ok().text(), " as snapshot ")
	first.sh(t, "echo later >/mark").ok()
	for range 7 {
		first.call(t, "snapshot", args{}).ok()
	}
	first.call(t, "snapshot", args{}).fails("has made its 8 snapshots")
	first.leave()

	second := connect(t, "auto", v.Argv("mcp", "--snapshot", name, "--isolation", "namespace", "--disk", "128MiB")...)
	wantText(t, second.tools(t)["run_command"], busybox(t))
	second.sh(t, "cat /mark").ok("saved\n")
}
