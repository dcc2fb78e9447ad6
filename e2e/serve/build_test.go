//go:build e2e

package serve_test

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func newRegistry() http.Handler { return registry.New(registry.Logger(log.New(io.Discard, "", 0))) }

// hubWith serves an image under some of Docker Hub's names, and returns the flag that uses it as a mirror.
func hubWith(t *testing.T, ref string, names ...string) string {
	t.Helper()
	index, err := layout.ImageIndexFromPath(strings.TrimPrefix(ref, "oci:"))
	must(t, err)
	manifest, err := index.IndexManifest()
	must(t, err)
	img, err := index.Image(manifest.Manifests[0].Digest)
	must(t, err)
	hub := httptest.NewServer(newRegistry())
	t.Cleanup(hub.Close)
	for _, n := range names {
		tag, err := name.NewTag(hub.Listener.Addr().String() + "/" + n)
		must(t, err)
		must(t, remote.Write(tag, img))
	}
	return "--registry-mirror=docker.io=" + hub.Listener.Addr().String()
}

// serveBuilds is serve for a test that builds templates, which it removes at its end with their cache.
func serveBuilds(t *testing.T, flags ...string) *server {
	t.Helper()
	removeBuildsAtEnd(t)
	return serve(t, flags...)
}

func removeBuildsAtEnd(t *testing.T) {
	t.Cleanup(func() {
		left, err := local.Host().ListSnapshots("default")
		must(t, err)
		store := localclient.New(local.Host(), "").SnapshotStore()
		for _, snap := range left {
			must(t, store.RemoveSnapshot(context.Background(), snap.Namespace, snap.Name))
		}
	})
}

func TestTheSDKBuildsTemplates(t *testing.T) {
	s := serveBuilds(t, hubWith(t, image(t), "e2bdev/base"))
	s.run(t, python, "build.py")

	s.stop(syscall.SIGKILL)
	s.start()
	b := s.create(alice, `{"templateID": "app:stable"}`)
	s.wantOutput(b, "id -un; cat said", "user\nhello world from user")
	s.as(bob, "POST /sandboxes", `{"templateID": "app"}`).want(http.StatusNotFound)
	s.as(bob, "DELETE /templates/app", "").want(http.StatusNotFound)
	s.as(alice, "POST /sandboxes", `{"templateID": "app:other"}`).want(http.StatusNotFound, "does not exist")
	s.as(alice, "DELETE /templates/app", "").want(http.StatusNoContent)
	s.as(alice, "GET /templates/app/tags", "").want(http.StatusNotFound)
	s.as(alice, "POST "+b.path()+"/fork", "").want(http.StatusCreated, "sandboxID")
}

// A build is what a server says of one that it has registered.
type build struct{ TemplateID, BuildID string }

func (s *server) register(key, body string) (b build) {
	s.t.Helper()
	s.as(key, "POST /v3/templates", body).want(http.StatusAccepted).into(&b)
	return b
}

func (b build) path() string { return "/templates/" + b.TemplateID + "/builds/" + b.BuildID }

func (s *server) startBuild(key string, b build, recipe string) {
	s.t.Helper()
	s.as(key, "POST /v2"+b.path(), recipe).want(http.StatusAccepted)
}

// awaitBuild returns the status of a build that has ended.
func (s *server) awaitBuild(key string, b build) (r reply) {
	s.t.Helper()
	eventually(s.t, func() error {
		r = s.as(key, "GET "+b.path()+"/status", "").want(http.StatusOK)
		if bytes.Contains(r.body, []byte(`"status":"building"`)) {
			return fmt.Errorf("it is still building: %s", r.body)
		}
		return nil
	})
	return r
}

const filesHash = "00000000000000000000000000000000000000000000000000000000000000aa"

// upload sends an archive of one file, named f, and returns the path that it went to.
func (s *server) upload(key, content string) string {
	s.t.Helper()
	var offer struct{ URL string }
	s.as(key, "GET /templates/any/files/"+filesHash, "").want(http.StatusCreated, `"present":false`).into(&offer)
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	must(s.t, w.WriteHeader(&tar.Header{Name: "f", Mode: 0o644, Size: int64(len(content))}))
	_, err := io.WriteString(w, content)
	must(s.t, err)
	must(s.t, w.Close())
	path := strings.TrimPrefix(offer.URL, s.URL)
	s.do("PUT "+path, archive.String()).want(http.StatusOK)
	return path
}

const copyAndRun = `{"fromTemplate": "base", "steps": [
	{"type": "RUN", "args": ["head -c 16 /dev/urandom | md5sum >id"]}, {"type": "COPY", "args": ["f", "f"], "filesHash": "` + filesHash + `"}]}`

func TestKeysShareNoUploadsAndNoSteps(t *testing.T) {
	s := serveBuilds(t)
	s.upload(alice, "alice's")
	first, again, other := s.register(alice, `{"name": "t:a"}`), s.register(alice, `{"name": "u"}`), s.register(bob, `{"name": "t:a"}`)
	s.as(bob, "POST /v2"+other.path(), copyAndRun).want(http.StatusBadRequest, "step 2: no archive")
	s.as(bob, "POST /v2"+first.path(), copyAndRun).want(http.StatusNotFound)
	s.upload(bob, "bob's")
	s.startBuild(alice, first, copyAndRun)
	s.startBuild(alice, again, copyAndRun)
	s.startBuild(bob, other, copyAndRun)
	s.as(alice, "POST /v2"+first.path(), copyAndRun).want(http.StatusConflict)
	made := func(key string, b build, template string) []string {
		s.awaitBuild(key, b).want(http.StatusOK, `"status":"ready"`)
		return strings.Split(s.sh(s.create(key, fmt.Sprintf(`{"templateID": %q}`, template)), "cat id f"), "\n")
	}
	a, b, c := made(alice, first, "t:a"), made(alice, again, "u"), made(bob, other, "t:a")
	if a[0] != b[0] || a[0] == c[0] || a[1] != "alice's" || c[1] != "bob's" {
		t.Errorf("Alice's templates have %q and %q, and Bob's %q", a, b, c)
	}
}

func TestBuildsThatAreRefused(t *testing.T) {
	confined := write(t, "templates.hcl", fmt.Sprintf("template \"confined\" {\n user = \"agent\"\n config { image = %q }\n}", image(t)))
	s := serveBuilds(t, "--templates", confined, "--memory", "1GiB")
	s.as(alice, "POST /v3/templates", `{"name": "base"}`).want(http.StatusForbidden, "operator")
	s.as(alice, "POST /v3/templates", `{"name": "../x"}`).want(http.StatusBadRequest, "cannot name")
	s.as(alice, "POST /v3/templates", `{"name": "x", "memoryMB": 2048}`).want(http.StatusBadRequest, "--memory")
	for recipe, want := range map[string][]string{
		`{"fromTemplate": "confined"}`:                                             {`"step":"base"`, "confined to a user"},
		fmt.Sprintf(`{"fromImage": %q}`, image(t)):                                 {`"step":"base"`, "a path on the host"},
		`{"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["ls /no"]}]}`: {`"step":"1"`, "/no: No such file"},
		`{"fromTemplate": "base", "startCmd": "exit 7", "readyCmd": "false"}`:      {`"step":"finalize"`, "start command exited with status 7"},
	} {
		b := s.register(alice, `{"name": "x"}`)
		s.as(alice, "POST /v2"+b.path(), `{"fromImage": "a:b", "steps": [{"type": "ADD"}]}`).want(http.StatusBadRequest, "step 1", "ADD")
		s.startBuild(alice, b, recipe)
		s.awaitBuild(alice, b).want(http.StatusOK, append(want, `"status":"error"`)...)
	}

	path := s.upload(alice, "")
	s.do("PUT "+strings.Replace(path, "key=alice", "key=bob", 1), "").want(http.StatusUnauthorized)
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.URL, "http://"))
	must(t, err)
	defer conn.Close()
	fmt.Fprintf(conn, "PUT %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\nConnection: close\r\n\r\n", path, 2<<30)
	if answer, _ := io.ReadAll(conn); !bytes.Contains(answer, []byte(" 413 ")) {
		t.Errorf("an upload of 2 GiB got %s", answer)
	}
}

// agentImage runs as agent, who cannot read /root/answer. It sets no PATH.
var agentImage = local.Image(func() (v1.Image, error) {
	img, err := testimage.Busybox()
	if err == nil {
		img, err = testimage.WithPrograms(img, "/bin/bash")
	}
	if err != nil {
		return nil, err
	}
	layer, err := testimage.Layer(testimage.File{Name: "root/answer", Mode: 0o600, Body: "forty-two"})
	if err == nil {
		img, err = mutate.AppendLayers(img, layer)
	}
	if err != nil {
		return nil, err
	}
	return mutate.Config(img, v1.Config{User: "agent"})
})

func TestAnImagesUserConfinesBuildsToo(t *testing.T) {
	const templates = "template \"confined\" {\n config { image = %[1]q }\n}\ntemplate \"open\" {\n default_user = \"agent\"\n config { image = %[1]q }\n}"
	s := serveBuilds(t, "--templates", write(t, "templates.hcl", fmt.Sprintf(templates, agentImage(t))))
	s.wantOutput(s.create(alice, `{"templateID": "confined"}`), "cat /root/answer 2>/dev/null || id -un", "agent")
	for base, want := range map[string]string{"confined": "confined to a user", "open": "forty-two in /opt:/usr/local/sbin:"} {
		b := s.register(alice, `{"name": "x", "cpuCount": 1, "memoryMB": 512}`)
		s.startBuild(alice, b, fmt.Sprintf(`{"fromTemplate": %q, "steps": [
			{"type": "ENV", "args": ["PATH", "/opt:$PATH"]}, {"type": "RUN", "args": ["echo $(cat /root/answer) in $PATH", "root"]}]}`, base))
		s.awaitBuild(alice, b).want(http.StatusOK, want)
	}
}

func TestTheServersUserConfinesBuiltTemplates(t *testing.T) {
	s := serveBuilds(t, hubWith(t, agentImage(t), "library/task"), "--user", "agent")
	b := s.register(alice, `{"name": "t", "cpuCount": 1, "memoryMB": 512}`)
	s.startBuild(alice, b, `{"fromImage": "task", "steps": [{"type": "USER", "args": ["root"]}]}`)
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)
	box := s.create(alice, `{"templateID": "t"}`)
	s.wantOutput(box, "id -un", "agent")
	for query, readable := range map[string]bool{"/etc/passwd": true, "/root/answer": false, "/root/answer&username=root": false} {
		if r := s.do("GET /files?path="+query, "", "E2b-Sandbox-Id", box.ID, "X-Access-Token", box.AccessToken); (r.status == http.StatusOK) != readable {
			t.Errorf("%s: got %d, %s", query, r.status, r.body)
		}
	}
}

// This is what the SDKs make of CMD ["sh", "-c", "sleep infinity"], with a longer guess. Like Harbor,
// it keeps a step's variables for the commands of later sandboxes, which may have no network.
func TestATaskWhoseCommandIdlesIsReadyAtOnce(t *testing.T) {
	s := serveBuilds(t, "--allow", "packages.test")
	b := s.register(alice, `{"name": "t", "cpuCount": 1, "memoryMB": 512}`)
	s.startBuild(alice, b, `{"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["export -p >saved"]}],
		"startCmd": "sh -c 'sleep infinity'", "readyCmd": "sleep 9999"}`)
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)
	box := s.create(alice, `{"templateID": "t", "allow_internet_access": false}`)
	s.wantOutput(box, `bash -c '. ./saved; test -s "$SSL_CERT_FILE" && test -s "$NODE_EXTRA_CA_CERTS" && echo found'`, "found")
}

func TestADefaultUserIsNoConfinement(t *testing.T) {
	s := serve(t, "--templates", write(t, "templates.hcl", fmt.Sprintf("template \"t\" {\n default_user = \"agent\"\n config { image = %q }\n}", image(t))))
	b := s.create(bob, `{"templateID": "t"}`)
	s.wantOutput(b, "id -un", "agent")
	headers := []string{"E2b-Sandbox-Id", b.ID, "X-Access-Token", b.AccessToken, "Content-Type", "application/octet-stream"}
	if r := s.do("POST /files?path=/etc/note", "x", headers...); r.status == http.StatusOK {
		t.Error("the default user wrote in /etc")
	}
	s.do("POST /files?path=/etc/note&username=root", "x", headers...).want(http.StatusOK)
	daemon{s, b}.call("filesystem.Filesystem/MakeDir", `{"path": "/workspace"}`).want(http.StatusOK)
	s.wantOutput(b, "stat -c %U /workspace", "agent")

	s.create(bob, "")
	s.as(bob, "POST /sandboxes", "").want(http.StatusTooManyRequests, "maximum number of concurrent")
}

func TestBuiltTemplatesOnNomad(t *testing.T) {
	agent := startNomad(t)
	servers, err := agent.Submit(jobs.Records, nil)
	must(t, err)
	t.Cleanup(func() { must(t, servers.Stop()) })
	s := serveOnNomad(t, testbed.AnyIsolation(t, local.Probe))
	s.upload(alice, "uploaded")
	b := s.register(alice, `{"name": "t", "cpuCount": 1, "memoryMB": 512}`)
	s.startBuild(alice, b, copyAndRun)
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)

	s.stop(syscall.SIGTERM)
	s.start()
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)
	box := s.create(alice, fmt.Sprintf(`{"templateID": "t:%s"}`, b.BuildID))
	s.wantOutput(box, "id -un; cat f", "user\nuploaded")
	s.as(alice, "DELETE "+box.path(), "").want(http.StatusNoContent)
	s.as(alice, "DELETE /templates/"+b.TemplateID, "").want(http.StatusNoContent)
	s.as(alice, "POST /sandboxes", `{"templateID": "t"}`).want(http.StatusNotFound)
}

func TestBuildsOfOneRecipeGoToOneNode(t *testing.T) {
	if testbed.AnyIsolation(t, local.Probe) != plan.Namespace {
		t.Skip("each step would boot a VM")
	}
	if runtime.NumCPU() < 2 {
		t.Skip("a node needs room for a sandbox and a build, of one CPU each")
	}
	agent := startNomadWith(t, cluster.Options{Nodes: 2, MemoryMiB: 4096})
	_, _, err := agent.Operator().SchedulerSetConfiguration(&nomad.SchedulerConfiguration{SchedulerAlgorithm: nomad.SchedulerAlgorithmSpread}, nil)
	must(t, err)
	s := serveOnNomad(t, plan.Namespace)
	// cachedSteps builds a template, and counts the steps that did not run.
	cachedSteps := func(name, moreSteps string) int {
		b := s.register(alice, fmt.Sprintf(`{"name": %q, "cpuCount": 1, "memoryMB": 512}`, name))
		s.startBuild(alice, b, `{"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["touch made"]}`+moreSteps+`]}`)
		status := s.awaitBuild(alice, b)
		status.want(http.StatusOK, `"status":"ready"`)
		return strings.Count(string(status.body), "cached")
	}
	cachedSteps("first", "")
	box := s.create(alice, `{"templateID": "first"}`) // so that Nomad prefers the other node
	if cachedSteps("second", "") == 0 {
		t.Error("the same recipe ran again")
	}
	if cachedSteps("control", `, {"type": "ENV", "args": ["A", "b"]}`) != 0 {
		t.Error("Nomad did not place another recipe on the other node")
	}
	s.as(alice, "DELETE "+box.path(), "").want(http.StatusNoContent)
}
