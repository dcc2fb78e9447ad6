//go:build e2e

package snapshot_test

import (
	"archive/tar"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// treeImage has two levels of directories under /x, with files at each.
var treeImage = local.Image(func() (v1.Image, error) {
	files := []testimage.File{{Name: "x", Type: tar.TypeDir}}
	for dir := range strings.FieldsSeq("a b c a/a a/b b/a b/c c/c") {
		files = append(files, testimage.File{Name: "x/" + dir, Type: tar.TypeDir},
			testimage.File{Name: "x/" + dir + "/f", Body: dir}, testimage.File{Name: "x/" + dir + "/g", Body: dir + dir})
	}
	return withFiles(testimage.Busybox, files...)
})

func withFiles(base func() (v1.Image, error), files ...testimage.File) (v1.Image, error) {
	img, err := base()
	if err != nil {
		return nil, err
	}
	layer, err := testimage.Layer(files...)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}

// describeTree prints all that a snapshot must keep of /x. That leaves out counts of links,
// since overlayfs does not keep those of a lower layer's files true when one name changes.
const describeTree = `cd /x
find . -type d | sort | xargs stat -c '%n %a %u:%g'
find . ! -type d | sort | xargs stat -c '%N %F %a %u:%g %s %Y'
find . -type f | sort | xargs md5sum`

// randomEdits returns commands, some of which fail, that change /x.
func randomEdits(r *rand.Rand, count int) string {
	pick := func(words string) string { all := strings.Fields(words); return all[r.IntN(len(all))] }
	dir := func() string { return pick("a b c d a/a a/b b/a b/c c/c d/a") }
	file := func() string { return dir() + "/" + pick("f g h") }
	var edits strings.Builder
	for i := range count {
		fmt.Fprintf(&edits, "(%s) 2>/dev/null || true\n", []string{
			"mv " + dir() + " " + dir(), "mv " + file() + " " + file(), "rm " + file(), "mkdir -p " + dir(),
			"d=" + pick("a/a a/b b/a b/c c/c") + "; rm -r $d; mkdir $d", fmt.Sprintf("echo %d >> %s", i, file()),
			"ln " + file() + " " + file(), "ln -s " + file() + " " + file(), "mkfifo " + dir() + "/pipe",
			"chmod " + pick("700 4755 1777") + " " + pick(dir()+" "+file()), "chown -h 1000:7 " + pick(dir()+" "+file()),
		}[r.IntN(11)])
	}
	return "cd /x\n" + edits.String()
}

// Each snapshot is made on the one before, and must show what its sandbox last saw.
func TestSnapshotsKeepRandomEdits(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		rounds := 2
		if isolation == plan.Namespace {
			rounds = image.MaxLayers + 1 // so that layers have to be merged
		}
		r := rand.New(rand.NewPCG(8, uint64(rounds)))
		const separator = "edited\n"
		from, last := []string{"--image", treeImage(t)}, ""
		for round := range rounds {
			name, output := create(t, script(describeTree+"\n"+randomEdits(r, 25)+"echo "+separator+describeTree,
				append(from, "--disk-only", "--isolation", string(isolation))...))
			before, after, _ := strings.Cut(output, separator)
			if round > 0 {
				wantSame(t, before, last)
			}
			if before == after {
				t.Errorf("round %d changed nothing", round)
			}
			from, last = []string{"--snapshot", name}, after
		}
		// Files do not care which isolation wrote them.
		wantSame(t, paddock(t, "run", script(describeTree, append(from, "--isolation", "namespace")...)...).want(0), last)
	})
}

// The image has no hard links, so each that the sandbox sees is its own, and must be kept.
func TestSnapshotKeepsHardLinks(t *testing.T) {
	const describeLinks = describeTree + "\nfind . ! -type d | sort | xargs stat -c '%n has %h'"
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		link := "cd /x; for d in a b c a/a b/c; do ln $d/f c/c/link$((i+=1)); ln $d/g $d/link; done\n"
		edits := link + randomEdits(rand.New(rand.NewPCG(8, 1)), 60)
		name, want := create(t, script(edits+describeLinks, "--image", treeImage(t), "--disk-only", "--isolation", string(isolation)))
		wantText(t, want, "has 2")
		wantSame(t, paddock(t, "run", script(describeLinks, "--snapshot", name, "--isolation", "namespace")...).want(0), want)
	})
}

// Each layer and each volume takes one of a VMM's few device slots.
func TestDeepestSnapshotStartsWithEveryVolume(t *testing.T) {
	// Its layers leave /tmp implied, which takes one more to repair.
	deepImage := local.Image(func() (v1.Image, error) {
		img, err := testimage.Busybox()
		for i := 0; i < image.MaxLayers && err == nil; i++ {
			img, err = withFiles(func() (v1.Image, error) { return img, nil }, testimage.File{Name: fmt.Sprint("tmp/layer", i)})
		}
		return img, err
	})
	begin(t)
	name, _ := create(t, script("echo top > /top", "--image", deepImage(t), "--isolation", "namespace"))
	if m := decode[snapshot.Manifest](t, paddock(t, "snapshot inspect --json "+name).want(0)); len(m.Disk.Layers) != image.MaxLayers+1 {
		t.Fatalf("the snapshot has %d layers, and so is not the deepest", len(m.Disk.Layers))
	}
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		flags := []string{"--snapshot", name, "--isolation", string(isolation)}
		for i := range plan.MaxVolumes {
			flags = append(flags, "--volume", fmt.Sprintf("%s:/v%d:16MiB", unique(), i))
		}
		output := paddock(t, "run", script("cat /top; ls /tmp/layer* | wc -l; grep -c ' /v[0-9] ext4 rw' /proc/mounts", flags...)...).want(0)
		wantSame(t, output, fmt.Sprintf("top\n%d\n%d\n", image.MaxLayers, plan.MaxVolumes))
	})
}

var pythonImage = local.Image(func() (v1.Image, error) {
	roots, err := os.ReadFile(testbed.CAFile)
	if err != nil {
		return nil, err
	}
	return withFiles(testimage.Python,
		testimage.File{Name: "etc/ssl/certs/ca-certificates.crt", Body: string(roots)},
		testimage.File{Name: "usr/lib/python3/dist-packages/certifi/cacert.pem", Body: string(roots)})
})

func TestSnapshotKeepsAttributesAndNotTheAuthority(t *testing.T) {
	const (
		netRaw  = "0100000200200000" + "000000000000000000000000" // cap_net_raw=ep
		bundles = "/etc/ssl/certs/ca-certificates.crt /usr/lib/python3/dist-packages/certifi/cacert.pem"
	)
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		name, authority := create(t, script(`touch /capable; mkdir /new; ln /capable /new/link; ln /etc/passwd /new/passwd
			python -Sc 'import os; os.setxattr("/capable", "user.note", b"kept"); os.setxattr("/capable", "security.capability", bytes.fromhex("`+netRaw+`"))'
			echo "# mine" >> /etc/ssl/certs/ca-certificates.crt
			line=$(grep -m1 -B2 END /run/paddock/ca.pem | head -1); for f in `+bundles+`; do grep -q "$line" $f; done; echo -n $line`,
			"--image", pythonImage(t), "--isolation", string(isolation), "--disk-only"))

		output := paddock(t, "run", script(`
			python -Sc 'import os; print(os.getxattr("/capable", "user.note").decode(), os.getxattr("/capable", "security.capability").hex())'
			stat -c '%n %h' /capable /new/link /etc/passwd /new/passwd
			grep -c "# mine" /etc/ssl/certs/ca-certificates.crt
			grep -rl '`+authority+`' /etc /run /usr/local `+bundles+` || echo gone`, "--snapshot", name, "--isolation", "namespace")...).want(0)
		wantSame(t, output, "kept "+netRaw+"\n/capable 2\n/new/link 2\n/etc/passwd 2\n/new/passwd 2\n1\ngone\n")
	})
}

func TestFilesBeyondTheDiskLimitAreRefused(t *testing.T) {
	begin(t)
	name := unique()
	paddock(t, "snapshot create "+name, fresh(t, plan.Namespace, "truncate -s 1G /holes")...).want(125, "exceed the disk limit", "was not saved")
	paddock(t, "snapshot create "+name, fresh(t, plan.Namespace, "touch /.wh.bin")...).want(125, "/.wh.bin cannot be saved")
	paddock(t, "snapshot create "+name, fresh(t, plan.Namespace, "truncate -s 32M /holes")...).want(0)
}
