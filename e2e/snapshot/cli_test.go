//go:build e2e

package snapshot_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/internal/testutil/testregistry"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestLifeOfASnapshot(t *testing.T) {
	begin(t)
	name, _ := create(t, fresh(t, plan.Namespace, "echo saved > /tmp/file", "--env", "TZ=CET", "--user", "agent"))
	m := decode[snapshot.Manifest](t, paddock(t, "snapshot inspect --json "+name).want(0))
	if m.Version != snapshot.Version || m.Plan.Image != busybox(t) || m.Image.Digest == "" || !slices.Contains(m.Plan.Command, "echo saved > /tmp/file") {
		t.Errorf("the manifest does not say what made it: %+v", m)
	}
	wantText(t, paddock(t, "snapshot inspect "+name).want(0), m.Digest, busybox(t))
	wantText(t, paddock(t, "snapshot ls").want(0), name)

	dir := filepath.Join(t.TempDir(), "record")
	for range 2 { // the first changes nothing for the second
		must(t, os.RemoveAll(dir))
		wantSame(t, paddock(t, "run", script("cat /tmp/file; echo $TZ $(id -un); echo spoilt > /tmp/file", "--snapshot", name, "--record", dir)...).want(0),
			"saved\nCET agent\n")
	}
	if result, err := record.ReadResult(dir); err != nil || result.Snapshot == nil || result.Snapshot.Digest != m.Digest {
		t.Errorf("the record does not name the snapshot: %+v, %v", result.Snapshot, err)
	}

	if out := paddock(t, "snapshot create "+name, fresh(t, plan.Namespace, "echo ran")...).want(2, "already exists"); out != "" {
		t.Error("the command ran, though its result could not be kept")
	}
	paddock(t, "run", script("true", "--snapshot", name, "--namespace", "other")...).want(125, "does not exist on this node")
	paddock(t, "run", script("true", "--snapshot", name, "--image", "alpine")...).want(125, "was made from the image")
	paddock(t, "run", script("true", "--snapshot", "../default/"+name)...).want(125, "is not a name")

	// It outlives the cache of images, and a sandbox outlives it.
	paddock(t, "gc --unused-for 0s").want(0)
	running := local.Command(t, plan.Namespace, busybox(t), script("echo up; sleep 600", "--snapshot", name)...).Start().Await("up")
	paddock(t, "snapshot rm "+name).want(0)
	paddock(t, "gc --unused-for 0s").want(0)
	paddock(t, "reset "+running.Sandbox().ID()).want(0)
	output, _ := running.Shell(t, "cat /tmp/file")
	wantSame(t, output, "saved\n")
	must(t, running.Sandbox().Stop(t.Context(), 0, 0))
	running.Wait()
	paddock(t, "snapshot rm "+name).want(2, "does not exist")
	wantText(t, paddock(t, "gc --json").want(0), `"snapshots":1`)
}

func TestFailedCommandSavesNothing(t *testing.T) {
	begin(t)
	namespace := unique()
	paddock(t, "snapshot create failed", fresh(t, plan.Namespace, "exit 3", "--namespace", namespace)...).want(3, "was not saved")
	paddock(t, "snapshot create setup:x", fresh(t, plan.Namespace, "true", "--namespace", namespace)...).want(2, "is not a name")
	if names := listed(t, namespace); names != nil {
		t.Errorf("got %q", names)
	}
}

func writePolicy(t *testing.T, images, storage string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `profile "p" {
		namespaces = ["*"]
		isolation  = ["namespace"]
		images     = [%q]
		storage {
			%s
		}
	}`, images, storage), 0o600))
	return path
}

func TestQuota(t *testing.T) {
	begin(t)
	flags := []string{"--namespace", unique(), "--policy", writePolicy(t, "**", "max_snapshots = 2\nmax_snapshot_space = \"4MiB\"")}
	paddock(t, "snapshot create big", fresh(t, plan.Namespace, "head -c 5000000 /dev/urandom > /big", flags...)...).want(125, "max_snapshot_space is 4MiB")
	create(t, fresh(t, plan.Namespace, "true", flags...))
	create(t, fresh(t, plan.Namespace, "true", flags...))
	paddock(t, "snapshot create third", fresh(t, plan.Namespace, "true", flags...)...).want(2, "max_snapshots is 2")
}

// startRegistry runs the real registry, and returns its address.
func startRegistry(t *testing.T) string {
	address, _ := testregistry.Start(t)
	return address
}

func TestPush(t *testing.T) {
	begin(t)
	registry := startRegistry(t)
	base, err := testimage.Busybox()
	must(t, err)
	tag, err := name.NewTag(registry + "/base:v1")
	must(t, err)
	must(t, remote.Write(tag, base))
	archive, dir := filepath.Join(t.TempDir(), "image.tar"), t.TempDir()
	must(t, tarball.WriteToFile(archive, tag, base))
	unpack := exec.Command("tar", "-xC", dir)
	unpack.Stdin = mutate.Extract(base)
	must(t, unpack.Run())

	for kind, ref := range map[string]string{"registry": tag.String(), "layout": busybox(t), "archive": "docker-archive:" + archive, "directory": "dir:" + dir} {
		first, _ := create(t, script("echo one > /one; rm /bin/vi", "--isolation", "namespace", "--image", ref, "--env", "PRIVATE=hush"))
		second, _ := create(t, script("echo two > /two", "--snapshot", first))
		paddock(t, "snapshot rm "+first).want(0)
		pushed := strings.TrimSpace(paddock(t, "snapshot push", second, registry+"/saved/"+kind+":v1").want(0))

		digest, err := name.NewDigest(pushed)
		must(t, err)
		img, err := remote.Image(digest)
		must(t, err)
		must(t, validate.Image(img, validate.Fast)) // the run below checks the layers
		if mediaType, _ := img.MediaType(); mediaType != types.OCIManifestSchema1 {
			t.Errorf("%s: the manifest is of type %s", kind, mediaType)
		}
		wantSame(t, paddock(t, "run", script("cat /one /two; test ! -e /bin/vi; echo $PRIVATE", "--isolation", "namespace", "--image", pushed)...).want(0), "one\ntwo\n\n")

		if kind == "directory" {
			must(t, os.WriteFile(dir+"/new", nil, 0o600))
			paddock(t, "snapshot push", second, registry+"/stale").want(2, "has changed since")
		}
	}
}

func TestBaseImageFromAMirror(t *testing.T) {
	begin(t)
	registry := startRegistry(t)
	base, err := testimage.Busybox()
	must(t, err)
	tag, err := name.NewTag(registry + "/cache/mirrored:v1")
	must(t, err)
	must(t, remote.Write(tag, base))
	ref, mirror := registry+"/mirrored:v1", "--registry-mirror="+registry+"="+registry+"/cache"

	paddock(t, "run", script("true", "--isolation", "namespace", "--image", ref)...).want(125, "not found")
	paddock(t, "run", script("true", "--image", ref, "--registry-mirror", registry)...).want(125, "REGISTRY=MIRROR")
	saved, _ := create(t, script("echo one > /one", "--isolation", "namespace", "--image", ref, mirror))
	paddock(t, "snapshot push", saved, registry+"/saved:v1").want(2, "read the base image")
	paddock(t, "snapshot push", mirror, saved, registry+"/saved:v1").want(0)
}
