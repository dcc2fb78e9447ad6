//go:build e2e

package snapshot_test

import (
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestVolumeOutlivesItsSandboxes(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		name := unique()
		holder := local.Command(t, isolation, busybox(t), script(`echo kept > /data/file
			head -c 40000000 /dev/zero > /data/big || echo full; rm /data/big; echo up; sleep 600`,
			"--volume", name+":/data:16MiB", "--user", "agent")...).Start().Await("up")
		wantText(t, holder.Out.String(), "full")
		id := holder.Sandbox().ID()
		paddock(t, "run", fresh(t, isolation, "true", "--volume", name+":/data")...).want(125, "is in use by sandbox "+id)
		paddock(t, "volume rm "+name).want(2, "is in use")
		wantText(t, paddock(t, "volume ls").want(0), name, "16MiB", id)
		must(t, holder.Sandbox().Stop(t.Context(), 0, 0))
		holder.Wait()

		wantSame(t, paddock(t, "run", fresh(t, isolation, "cat /v/file; stat -c %U /v/file", "--volume", name+":/v")...).want(0), "kept\nagent\n")
		paddock(t, "run", fresh(t, plan.Namespace, "test ! -e /v/file", "--volume", name+":/v:16MiB", "--namespace", "other")...).want(0)
		paddock(t, "run", fresh(t, isolation, "true", "--volume", name+":/v:32MiB")...).want(125, "cannot be changed")
		if isolation != plan.Namespace {
			paddock(t, "run", fresh(t, plan.Namespace, "true", "--volume", name+":/v")...).want(125, "written by a VM")
		}
		paddock(t, "volume rm "+name).want(0)
		paddock(t, "run", fresh(t, plan.Namespace, "test ! -e /v/file", "--volume", name+":/v:16MiB")...).want(0)
	})
}

func TestVolumeOutlivesAReset(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		r := local.Command(t, isolation, busybox(t), script("echo run >> /data/runs; echo run $(wc -l < /data/runs); sleep 600",
			"--volume", unique()+":/data:16MiB")...).Start().Await("run 1")
		for _, next := range []string{"run 2", "run 3"} {
			paddock(t, "reset "+r.Sandbox().ID()).want(0)
			r.Await(next)
		}
		must(t, r.Sandbox().Stop(t.Context(), 0, 0))
		r.Wait()
	})
}

func TestVolumesKeepToTheProfile(t *testing.T) {
	begin(t)
	flags := []string{"--namespace", unique(), "--policy", writePolicy(t, "**", "volumes = [\"cache-*\"]\nmax_volume_space = \"40MiB\"")}
	with := func(volume string) *command {
		return paddock(t, "run", fresh(t, plan.Namespace, "true", append(flags, "--volume", volume)...)...)
	}
	with("other:/v:16MiB").want(125, "storage.volumes")
	with("/srv:/v").want(125, "no host directory is shared")
	with("cache-a:/v:32MiB").want(0)
	with("cache-b:/v:16MiB").want(125, "max_volume_space is 40MiB")
}
