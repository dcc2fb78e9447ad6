package snapshot

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A sharingCluster is a registry whose answers a test can change, and the key of its nodes.
type sharingCluster struct {
	repository, blobs string
	key               ClusterKey
	change            atomic.Pointer[func(*http.Request, []byte) []byte]
}

func newSharingCluster(t *testing.T) *sharingCluster {
	c := &sharingCluster{blobs: t.TempDir(), key: ClusterKey{[]byte(rand.Text())}}
	honest := registry.New(registry.Logger(log.New(io.Discard, "", 0)), registry.WithBlobHandler(registry.NewDiskBlobHandler(c.blobs)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		change := c.change.Load()
		if change == nil {
			honest.ServeHTTP(w, r)
			return
		}
		answer := httptest.NewRecorder()
		honest.ServeHTTP(answer, r)
		w.WriteHeader(answer.Code)
		_, _ = w.Write((*change)(r, answer.Body.Bytes()))
	}))
	t.Cleanup(server.Close)
	c.repository = server.Listener.Addr().String() + "/snapshots"
	return c
}

func (c *sharingCluster) node(t *testing.T) *Registry {
	r, err := NewStore(t.TempDir()).Registry(image.NewStore(t.TempDir()), c.repository, c.key)
	must(t, err)
	return r
}

var sharedRef = Ref{"team", "a"}

const remembered = "what-the-workload-remembers"

// share saves and publishes sharedRef, and returns its memory, which has holes and a short last chunk.
func share(t *testing.T, r *Registry) []byte {
	d, err := draft(t, r.store, sharedRef.Name, roomy)
	must(t, err)
	memory := append(make([]byte, 3*chunkSize+1), remembered...)
	for name, content := range map[string][]byte{"memory": memory, GatewayFile: []byte("key"), SharedGatewayFile: []byte("salt")} {
		must(t, os.WriteFile(filepath.Join(d.MachineDir(), name), content, 0o600))
	}
	must(t, d.Commit(t.Context()))
	must(t, r.Publish(t.Context(), sharedRef))
	return memory
}

func admitAll(*Manifest) (plan.Quota, error) { return roomy.Plan.Storage.Quota, nil }

func TestASnapshotAndItsRemovalReachOtherNodes(t *testing.T) {
	c := newSharingCluster(t)
	from, to := c.node(t), c.node(t)
	memory := share(t, from)
	blobs, _ := filepath.Glob(filepath.Join(c.blobs, "*", "*"))
	if len(blobs) == 0 {
		t.Fatal("the registry has no blobs")
	}
	for _, path := range blobs {
		if text, _ := os.ReadFile(path); bytes.Contains(text, []byte(remembered)) || bytes.Contains(text, []byte(`"team"`)) {
			t.Errorf("%s is in clear", path)
		}
	}

	wantError(t, to.Fetch(t.Context(), sharedRef, func(*Manifest) (plan.Quota, error) { return plan.Quota{}, errors.New("refused") }), "refused")
	wantNames(t, to.store)
	must(t, to.Fetch(t.Context(), sharedRef, admitAll))
	snap := use(t, to.store, "a")
	if got, _ := os.ReadFile(filepath.Join(snap.MachineDir(), "memory")); !bytes.Equal(got, memory) {
		t.Error("the memory has changed")
	}
	if _, err := os.Stat(filepath.Join(snap.MachineDir(), GatewayFile)); err == nil {
		t.Error("the key of the CA has travelled")
	}
	snap.Close()

	rival := c.node(t)
	must(t, save(t, rival.store, "a", roomy))
	wantError(t, rival.Publish(t.Context(), sharedRef), "already exists")

	must(t, from.store.Remove(t.Context(), sharedRef))
	must(t, from.Sync(t.Context()))
	must(t, to.Fetch(t.Context(), sharedRef, admitAll))
	wantNames(t, to.store)
}

func TestTheRegistryIsNotTrusted(t *testing.T) {
	c := newSharingCluster(t)
	from, to := c.node(t), c.node(t)
	share(t, from)

	other := Ref{"others", "a"}
	sealed, err := from.repository.Get(t.Context(), c.key.tag(sharedRef))
	must(t, err)
	must(t, from.repository.Put(t.Context(), c.key.tag(other), sealed, nil))
	wantError(t, to.Fetch(t.Context(), other, admitAll), "was not put there under that name")

	c.change.Store(new(func(r *http.Request, body []byte) []byte {
		if strings.Contains(r.URL.Path, "/blobs/") && !bytes.Equal(body, sealed) {
			body[0] ^= 1
		}
		return body
	}))
	wantError(t, to.Fetch(t.Context(), sharedRef, admitAll), ErrRegistry.Error())
	wantNames(t, to.store)

	c.change.Store(nil)
	must(t, to.Fetch(t.Context(), sharedRef, admitAll))
	wantNames(t, to.store, "a")
}
