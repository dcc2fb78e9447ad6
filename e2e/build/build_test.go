//go:build e2e

// Package build_test drives `paddock build`.
package build_test

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { target.Main(m) }

func busybox(t *testing.T) string { return target.Image(t, "busybox", testimage.Busybox) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// contextOf returns a new directory with the files, given as names and contents.
func contextOf(t *testing.T, files ...string) string {
	t.Helper()
	dir := t.TempDir()
	for file := range slices.Chunk(files, 2) {
		name := filepath.Join(dir, file[0])
		must(t, os.MkdirAll(filepath.Dir(name), 0o755))
		must(t, os.WriteFile(name, []byte(file[1]), 0o644))
	}
	return dir
}

// build builds a directory in which the image named base is busybox. Later flags override earlier ones.
func build(t *testing.T, v target.Target, name, dir string, flags ...string) target.Result {
	t.Helper()
	usual := []string{"-t", name, "--isolation", string(v.Isolation), "--disk", "64MiB", "--base", "base=" + busybox(t), dir}
	return v.Do(t, "build", append(usual, flags...)...)
}

func run(t *testing.T, v target.Target, image string, args ...string) target.Result {
	t.Helper()
	return v.Do(t, "run", v.Sandbox(image, args...)...)
}

func wantSteps(t *testing.T, r target.Result, ran, cached int) {
	t.Helper()
	r.Want(0)
	if strings.Count(r.Stderr, "paddock: record ") != ran || strings.Count(r.Stderr, "paddock: cached") != cached {
		t.Errorf("want %d steps run and %d cached:\n%s", ran, cached, r.Stderr)
	}
}

// withoutVMs is for tests of many steps, whose subject is not the isolation.
func withoutVMs(t *testing.T) target.Target {
	t.Helper()
	v := target.Local(t)
	if v.Isolation != plan.Namespace {
		t.Skip("each step would boot a VM")
	}
	return v
}

func TestTheImageIsWhatDockerWouldBuild(t *testing.T) {
	v := withoutVMs(t)
	dir := contextOf(t, "top.txt", "top", "dir/one.txt", "1", "dir/two.txt", "2", "logs/a.log", "", "logs/keep.log", "",
		".dockerignore", "logs\n!logs/keep.log\n*.gz\n!bundle.tar.gz\n.dockerignore\n")
	must(t, os.Symlink("/etc/shadow", filepath.Join(dir, "link")))
	must(t, os.Chown(filepath.Join(dir, "top.txt"), 1234, 1234))
	must(t, exec.Command("tar", "-C", dir, "--owner=9", "--group=9", "-czf", filepath.Join(dir, "bundle.tar.gz"), "dir/one.txt").Run())
	flags := []string{"-f", "testdata/stages/Dockerfile", "--build-arg", "BASE=base", "--build-arg", "LOCAL=given"}
	wantSteps(t, build(t, v, "team/app:v1", dir, flags...), 14, 0)

	run(t, v, "team/app:v1").Want(0, "agent /app 2 two words 1-none [] argument\n")
	got := run(t, v, "built:team/app:v1", "--user", "0", "--entrypoint", "", "--", "sh", "-c",
		`find /app /opt | sort | xargs stat -c '%n %u:%g %a %F'; stat -c %h /opt/tools/bin/a; cat ran script docs/* /opt/tools/sum; readlink src/link`).Want(0).Stdout
	const want = `/app 1000:1000 755 directory
/app/added 0:0 755 directory
/app/added/dir 0:0 755 directory
/app/added/dir/one.txt 9:9 644 regular file
/app/added/top.txt 0:0 644 regular file
/app/docs 0:0 755 directory
/app/docs/EOF 0:0 644 regular file
/app/docs/RAW 0:0 644 regular file
/app/new 1000:1000 755 directory
/app/new/deep 1000:1000 755 directory
/app/new/deep/one.txt 1000:1000 700 regular file
/app/new/deep/two.txt 1000:1000 700 regular file
/app/parents 0:0 755 directory
/app/parents/dir 0:0 755 directory
/app/parents/dir/one.txt 0:0 644 regular file
/app/ran 1000:1000 644 regular file
/app/renamed 5:5 644 regular file
/app/script 1000:1000 644 regular file
/app/src 0:0 755 directory
/app/src/bundle.tar.gz 0:0 644 regular file
/app/src/dir 0:0 755 directory
/app/src/dir/one.txt 0:0 644 regular file
/app/src/dir/two.txt 0:0 644 regular file
/app/src/link 0:0 777 symbolic link
/app/src/logs 0:0 755 directory
/app/src/logs/keep.log 0:0 644 regular empty file
/app/src/top.txt 0:0 644 regular file
/app/sub 1000:1000 755 directory
/opt 0:0 755 directory
/opt/followed 0:0 755 directory
/opt/followed/c 7:8 4750 regular file
/opt/tools 0:0 755 directory
/opt/tools/bin 0:0 755 directory
/opt/tools/bin/a 7:8 4750 regular file
/opt/tools/bin/b 7:8 4750 regular file
/opt/tools/bin/c 7:8 777 symbolic link
/opt/tools/sum 0:0 644 regular file
2
agent /app shell global given /home/agent
awk
global "given"
$GREETING
3
/etc/shadow
`
	if got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}

	// Times and ignored files do not count, and contents do.
	must(t, os.WriteFile(filepath.Join(dir, "top.txt"), []byte("top"), 0o644))
	must(t, os.WriteFile(filepath.Join(dir, "logs/b.log"), nil, 0o644))
	wantSteps(t, build(t, v, "team/app:v1", dir, flags...), 0, 14)
	must(t, os.WriteFile(filepath.Join(dir, "top.txt"), []byte("new"), 0o644))
	wantSteps(t, build(t, v, "team/app:v1", dir, flags...), 8, 6)
	run(t, v, "team/app:v1", "--entrypoint", "cat", "--", "renamed").Want(0, "new")
}

// The mounts are those of uv's guide, which also links what it installs to its cache.
func TestMountsAreSeenByTheirStepAlone(t *testing.T) {
	v := withoutVMs(t)
	dir := contextOf(t, "uv.lock", "locked\n", "src/main.c", "source", "Dockerfile", `FROM base AS tools
RUN echo 'echo tool' >/tool && chmod +x /tool
FROM base
RUN mkdir /app /src && echo image >/src/hidden && echo image >/app/uv.lock && echo kept >/tmp/kept && chown agent /app
WORKDIR /app
USER agent
RUN --mount=type=cache,target=/var/cache/uv,uid=1000 --mount=type=bind,source=uv.lock,target=uv.lock \
    --mount=source=src,target=/src --mount=from=tools,source=/tool,target=/new/bin/tool --mount=type=tmpfs,target=/tmp \
    echo wheel >/var/cache/uv/w && ln /var/cache/uv/w linked && ln /var/cache/uv/w /tmp/w && echo $(cat uv.lock; ls /src; ls /tmp; /new/bin/tool) >seen
`)
	const show = "echo $(cat seen linked uv.lock; ls /src; ls /tmp; ls -d /new /var/cache/uv 2>/dev/null; stat -c %U .)"
	wantSteps(t, build(t, v, "mounts", dir), 4, 0)
	run(t, v, "mounts", "--", "sh", "-c", show).Want(0, "locked main.c w tool wheel image hidden kept agent\n")

	must(t, os.WriteFile(dir+"/unused", nil, 0o644))
	wantSteps(t, build(t, v, "mounts", dir), 0, 4)
	must(t, os.WriteFile(dir+"/uv.lock", []byte("changed\n"), 0o644))
	wantSteps(t, build(t, v, "mounts", dir), 1, 3)
	run(t, v, "mounts", "--", "cat", "seen").Want(0, "changed main.c")
	wantSteps(t, build(t, v, "mounts", dir, "--deny-syscall", "chroot", "--target", "tools"), 1, 0)
}

func TestAStepHasThePolicysNetworkAndLeavesNoTraceOfIt(t *testing.T) {
	v := target.Local(t)
	base := target.Image(t, "curl", func() (v1.Image, error) {
		img, err := testimage.Busybox()
		if err != nil {
			return nil, err
		}
		return testimage.WithPrograms(img, "curl")
	})
	must(t, testbed.Internet.Host(t, "packages.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer the-secret")
	})))
	secrets := contextOf(t, "token", "the-secret")
	rules := contextOf(t, "policy.hcl", fmt.Sprintf("credential \"index\" {\n from_file = %q\n hosts = [\"packages.test\"]\n env = \"TOKEN\"\n}", secrets+"/token"))
	dir := contextOf(t, "Dockerfile", `FROM base
RUN mkdir /out && curl -fsS -H "Authorization: Bearer $TOKEN" -o /out/brokered https://packages.test/ && cp $NODE_EXTRA_CA_CERTS /out/copied && grep -c BEGIN /out/copied
`)
	flags := []string{"--base", "base=" + base, "--policy", rules, "--upstream-ca", testbed.CAFile}
	build(t, v, "fetched", dir, flags...).Want(1, "Dockerfile:2: RUN mkdir /out && curl", "exited with status", "packages.test")
	built := build(t, v, "fetched", dir, append(flags, "--credential", "index")...).Want(0, "\n2\n")

	kept := regexp.MustCompile(`paddock: record (\S+)`).FindStringSubmatch(built.Stderr)[1]
	_, err := record.Verify(kept)
	must(t, err)
	target.Run(t, target.Command(t, "grep", "-q", `"credential":"index"`, kept+"/audit.jsonl")).Want(0)
	run(t, v, "fetched", "--", "sh", "-c", `cat /out/brokered; echo " [$TOKEN] $(grep -c BEGIN /out/copied)"`).Want(0, "true [] 1\n")

	var img struct{ Name string }
	must(t, json.Unmarshal([]byte(build(t, v, "fetched", dir, append(flags, "--credential", "index", "--json")...).Want(0).Stdout), &img))
	if got := layerOf(t, v, img.Name); !slices.Equal(got, []string{".", "out", "out/brokered", "out/copied"}) {
		t.Errorf("the step's layer has %q", got)
	}
}

func TestTheCacheFollowsThePolicy(t *testing.T) {
	v := withoutVMs(t)
	dir := contextOf(t, "token", "the-secret", "Dockerfile", "FROM base\nRUN echo policy >/online\n")
	under := func(rules string) target.Result {
		return build(t, v, "governed", dir, "--credential", "index", "--policy", contextOf(t, "policy.hcl", rules))
	}
	const credential = "credential %q {\n from_file = \"%s/token\"\n hosts = [%q]\n}"
	wantSteps(t, under(fmt.Sprintf(credential, "index", dir, "old.test")), 1, 0)
	wantSteps(t, under(fmt.Sprintf(credential, "index", dir, "old.test")), 0, 1)
	wantSteps(t, under(fmt.Sprintf(credential, "index", dir, "new.test")), 1, 0)
	under(fmt.Sprintf(credential, "other", dir, "new.test")).Want(1, "Dockerfile:1", "index")
}

func TestBuildsOfOneThingAtOnceAreOneBuild(t *testing.T) {
	v := withoutVMs(t)
	var runs atomic.Int32
	must(t, testbed.Internet.Host(t, "count.test").ServeHTTP(80, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs.Add(1) })))
	dir, base := contextOf(t, "Dockerfile", "FROM base\nRUN wget -q -O /counted http://count.test/ && sleep 1\n"), busybox(t)
	var builds sync.WaitGroup
	for i := range 3 {
		builds.Go(func() {
			argv := v.Argv("build", "-t", fmt.Sprint("same:", i), "--isolation", "namespace", "--disk", "64MiB", "--base", "base="+base, "--allow", "count.test:80", dir)
			if output, err := target.Command(t, argv...).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, output)
			}
		})
	}
	builds.Wait()
	if runs.Load() != 1 {
		t.Errorf("the step ran %d times", runs.Load())
	}
	build(t, v, "same", dir, "--allow", "count.test:80", "--namespace", "other").Want(0)
	build(t, v, "same", dir, "--allow", "count.test:80", "--no-cache").Want(0)
	if runs.Load() != 3 {
		t.Errorf("after another namespace's build and one with no cache, the step has run %d times", runs.Load())
	}
}

func TestADockerfileReadsNothingOfTheHost(t *testing.T) {
	v := withoutVMs(t)
	host := contextOf(t, "secret", "of the host")
	dir := contextOf(t, "inside", "of the context")
	must(t, os.Symlink(host+"/secret", dir+"/out"))
	must(t, os.Symlink("/inside", dir+"/in"))
	try := func(line string) target.Result {
		must(t, os.WriteFile(dir+"/Dockerfile", []byte("FROM base\n"+line), 0o644))
		return build(t, v, "reader", dir)
	}
	try("COPY out /x").Want(1, `Dockerfile:2: COPY out /x: "out" is not in`)
	try("COPY ../"+filepath.Base(host)+"/secret /x").Want(1, "is not in")
	try("COPY --from=dir:"+host+" secret /x").Want(1, "a path on the host", "--base")
	try("COPY in /x\nRUN cat /x").Want(0, "of the context")
}

func TestScratchAndImagesThatAreBuiltOn(t *testing.T) {
	v := withoutVMs(t)
	build(t, v, "tiny", contextOf(t, "Dockerfile", "FROM scratch\nCOPY --from=base /bin/busybox /busybox\nONBUILD COPY note /\nENTRYPOINT [\"/busybox\", \"cat\"]\n")).Want(0, "built:tiny")
	if got := layerOf(t, v, "image.tiny"); !slices.Equal(got, []string{".", "busybox"}) {
		t.Errorf("the layer has %q", got)
	}
	build(t, v, "child", contextOf(t, "note", "triggered", "Dockerfile", "FROM tiny\nCMD [\"/note\"]\n")).Want(0)
	hub := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer hub.Close()
	pushed := hub.Listener.Addr().String() + "/child:1"
	v.Do(t, "snapshot push", "image.child", pushed).Want(0)
	run(t, v, pushed).Want(0, "triggered")
	v.Do(t, "image ls").Want(0, "built:tiny", "built:child")
	v.Do(t, "image rm", "tiny").Want(0)
	run(t, v, "built:tiny").Want(record.ExitFailure, "has no image built:tiny", "paddock build")
	run(t, v, "child").Want(0, "triggered")
}

func TestOnNomad(t *testing.T) {
	v := target.Nomad(t)
	v.Isolation = testbed.AnyIsolation(t, testbed.DefaultProbe)
	dir := contextOf(t, "note", "from the context", "Dockerfile", "FROM base\nENV WHERE=nomad\nCOPY note /\nRUN echo $WHERE >> /note\nCMD [\"cat\", \"/note\"]\n")
	wantSteps(t, build(t, v, "app", dir), 2, 0)
	wantSteps(t, build(t, v, "app", dir), 0, 2)
	build(t, v, "app", contextOf(t, "Dockerfile", "FROM python:3.13")).Want(1, "Dockerfile:1", `not permitted by profile "tests"`)

	servers, err := v.Nomad.Submit(jobs.Records, nil)
	must(t, err)
	defer func() { must(t, servers.Stop()) }()
	must(t, testbed.Await(t.Context(), target.Patience, func() error {
		if listed := v.Do(t, "image ls"); !strings.Contains(listed.Stdout, "built:app") {
			return fmt.Errorf("the image is not listed: %s", listed.Stderr)
		}
		return nil
	}))
	for i, ref := range []string{"app", "built:app"} {
		name := fmt.Sprint("from-image-", i)
		run(t, v, ref, "--detach", "--name", name).Want(0)
		v.Do(t, "exec", name, "cat", "/note").Want(0, "from the contextnomad")
		v.Do(t, "stop", name).Want(0)
	}
	v.Do(t, "image rm", "app").Want(0)
	run(t, v, "built:app", "--detach").Want(record.ExitFailure, "has no image built:app")
}
