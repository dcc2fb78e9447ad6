//go:build e2e

package interact

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/policy"
)

// A sandbox that cannot be dialled is taken to have ended, so none may be listed before it can be.
func TestASandboxAnswersAsSoonAsItIsListed(t *testing.T) {
	testbed.NeedIsolation(t, policy.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(time.Minute))
	defer cancel()
	for range 5 {
		run := local.Command(t, policy.Namespace, busybox(t), "--", policy.IdleCommand).Start()
		var listed []*sandbox.Sandbox
		for len(listed) == 0 { // with no pause, or the moment would be missed
			var err error
			listed, err = local.Host().List()
			must(t, err)
			must(t, ctx.Err())
		}
		conn, err := listed[0].Dial()
		must(t, err)
		must(t, conn.Close())
		must(t, listed[0].Started(ctx))
		must(t, listed[0].Signal(ctx, syscall.SIGTERM))
		run.Expect(record.Exited, 0)
	}
}
