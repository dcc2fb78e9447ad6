//go:build e2e

package policy_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
)

// serveImage starts a registry that has busybox, and returns a reference with its
// digest. Unless password is empty, only the node's login may read it.
func serveImage(t *testing.T, host, repository, password string) string {
	t.Helper()
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	must(t, testbed.Internet.Host(t, host).ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, got, _ := r.BasicAuth(); got != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	})))
	must(t, os.WriteFile(docker+"/config.json", fmt.Appendf(nil, `{"auths": {%q: {"username": "node", "password": %q}}}`, host, password), 0o600))

	img, err := testimage.Busybox()
	must(t, err)
	digest, err := img.Digest()
	must(t, err)
	ref, err := name.NewDigest(fmt.Sprintf("%s/%s@%s", host, repository, digest))
	must(t, err)
	must(t, remote.Write(ref, img, remote.WithTransport(testbed.Client().Transport), remote.WithAuthFromKeychain(authn.DefaultKeychain)))
	return ref.String()
}

func TestOnlyAProfileThatSaysSoUsesTheNodesLogin(t *testing.T) {
	begin(t)
	image := serveImage(t, "registry.test", "private", "opensesame")
	setPolicy(t, profile("")+namedProfile("trusted", "jobs = [\"trusted\"]\nregistry_logins = [\"registry.test\"]"))
	wantSuccess(t, job{id: "trusted", image: image, script: "true"}.run(t))
	wantRefusal(t, job{id: "untrusted", image: image, script: "true"}.run(t), "registry_logins") // though it is cached now
}

func TestVolumes(t *testing.T) {
	begin(t)
	must(t, os.WriteFile(datasets+"/v1/notes", []byte("original\n"), 0o644))
	must(t, os.WriteFile("/run/host-only", []byte("leaked\n"), 0o644))
	must(t, os.Symlink("/run/host-only", datasets+"/v1/link"))
	mount := func(id, source string, readOnly bool) job {
		return job{
			id: id, script: "cat /mnt/data/notes /mnt/data/link; echo changed >/mnt/data/notes",
			group: fmt.Sprintf("volume \"v\" {\ntype = \"host\"\nsource = %q\n}", source),
			task:  fmt.Sprintf("volume_mount {\nvolume = \"v\"\ndestination = \"/mnt/data\"\nread_only = %t\n}", readOnly),
		}
	}
	setPolicy(t, profile(`host_paths = ["`+datasets+`"]`))
	writable, escaping := mount("writable", "dataset", false).submit(t), mount("escaping", "escape", true).submit(t)
	e := mount("copied", "dataset", true).run(t)
	wantSuccess(t, e)
	if after, err := os.ReadFile(datasets + "/v1/notes"); e.Stdout != "original\n" || string(after) != e.Stdout {
		t.Errorf("the task read %q, and the host now has %q, %v", e.Stdout, after, err)
	}
	wantRefusal(t, wait(t, tasksOf(t, writable, 1)[0]), "volume_mount", "/mnt/data", "writable")
	wantRefusal(t, wait(t, tasksOf(t, escaping, 1)[0]), "must stay within")

	setPolicy(t, profile(`host_paths = ["/run/other"]`))
	wantRefusal(t, mount("unlisted", "dataset", true).run(t), datasets+"/current", "host_paths")
}

func TestExampleEvaluation(t *testing.T) {
	begin(t)
	image := serveImage(t, "registry.corp.example", "evals/math", "")
	must(t, os.WriteFile(datasets+"/v1/math.jsonl", []byte("{}\n{}\n{}\n"), 0o644))
	setPolicy(t, strings.NewReplacer("/srv/datasets", datasets, "cloud-hypervisor", "namespace").Replace(jobs.EvalPolicy))
	j, err := nomad.Submit(jobs.Eval, map[string]string{"image": image})
	must(t, err)
	e := wait(t, tasksOf(t, j, 1)[0])
	wantSuccess(t, e)
	wantText(t, e.Stdout, "3 /data/math.jsonl")
}
