package image

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// TestMain lets the test binary stand in for a process that pulls.
func TestMain(m *testing.M) {
	if dir := os.Getenv("PADDOCK_TEST_STORE"); dir != "" {
		must(NewStore(dir).Pull(context.Background(), os.Args[1], func(p Progress) { fmt.Println(p.Bytes) }))
		return
	}
	m.Run()
}

// A slowImage is an image whose one layer stops halfway the first time that it is
// fetched, until the client gives up.
type slowImage struct {
	ref  string
	size int64
	sent atomic.Int64 // bytes of the layer, to all clients
}

var slowBody = strings.Repeat("x", 1<<20)

func newSlowImage(t *testing.T) *slowImage {
	r, img := newFaultyRegistry(t, httptest.NewServer), imageOf(files{{Name: "big", Body: slowBody}})
	layer := must(img.Layers())[0]
	data := must(io.ReadAll(must(layer.Compressed())))
	slow := &slowImage{ref: r.push(t, "slow", img), size: int64(len(data))}
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		if req.Method != http.MethodGet || !strings.HasSuffix(req.URL.Path, must(layer.Digest()).Hex) {
			return false
		}
		if slow.sent.CompareAndSwap(0, slow.size/2) {
			_, _ = w.Write(data[:slow.size/2])
			w.(http.Flusher).Flush()
			<-req.Context().Done()
			return true
		}
		var from int64
		_, _ = fmt.Sscanf(req.Header.Get("Range"), "bytes=%d-", &from)
		slow.sent.Add(slow.size - from)
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(data))
		return true
	})
	return slow
}

// awaitHalf waits until the first half of the layer is on disk.
func (slow *slowImage) awaitHalf(s *Store) {
	for range time.Tick(20 * time.Millisecond) {
		for _, path := range stored(s, workDir, "*/*") {
			if info, err := os.Stat(path); err == nil && info.Size() == slow.size/2 {
				return
			}
		}
	}
}

func (slow *slowImage) wantOneDownload(t *testing.T, s *Store) {
	t.Helper()
	if sent := slow.sent.Load(); sent != slow.size {
		t.Errorf("the registry sent %d bytes of a layer of %d", sent, slow.size)
	}
	if left := stored(s, workDir, "*"); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
	wantTree(t, mustPull(t, s, slow.ref), listing{"big": plainFile + " " + slowBody})
}

// spawn starts a process that pulls, and returns it once it has reported so many bytes.
func (slow *slowImage) spawn(t *testing.T, s *Store, bytes int64) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), slow.ref)
	cmd.Env, cmd.Stderr = append(os.Environ(), "PADDOCK_TEST_STORE="+s.dir), os.Stderr
	lines := bufio.NewScanner(must(cmd.StdoutPipe()))
	check(t, cmd.Start())
	for lines.Scan() && lines.Text() != fmt.Sprint(bytes) {
		t.Log(lines.Text())
	}
	return cmd
}

func TestTwentyPullsAndTheFirstIsCancelled(t *testing.T) {
	slow, s := newSlowImage(t), NewStore(t.TempDir())
	ctx, cancel := context.WithCancel(t.Context())
	var waiting, all sync.WaitGroup
	all.Go(func() {
		if _, err := s.Pull(ctx, slow.ref, nil); !errors.Is(err, context.Canceled) {
			t.Errorf("the cancelled pull returned %v", err)
		}
	})
	slow.awaitHalf(s)
	results := make([]os.FileInfo, 19)
	for i := range results {
		waiting.Add(1)
		all.Go(func() {
			var last Progress
			seen := sync.OnceFunc(waiting.Done)
			defer seen()
			img, err := s.Pull(t.Context(), slow.ref, func(p Progress) {
				last = p
				if p.Bytes > 0 { // it sees how far the first has come
					seen()
				}
			})
			if err != nil || last.Stage != Ready || last.Bytes != slow.size || last.Layers != 1 {
				t.Errorf("pull %d ended with %+v, %v", i, last, err)
				return
			}
			results[i] = must(os.Stat(img.Layers[0]))
		})
	}
	waiting.Wait()
	cancel()
	all.Wait()
	for _, info := range results {
		if !os.SameFile(info, results[0]) {
			t.Fatal("the layer was converted more than once")
		}
	}
	slow.wantOneDownload(t, s)
}

func TestProcessesTakeOverFromOneThatIsKilled(t *testing.T) {
	slow, s := newSlowImage(t), NewStore(t.TempDir())
	first := slow.spawn(t, s, 0)
	slow.awaitHalf(s)
	others := []*exec.Cmd{slow.spawn(t, s, slow.size/2), slow.spawn(t, s, slow.size/2)}
	check(t, first.Process.Kill())
	wantError(t, first.Wait(), "killed")
	for _, cmd := range others {
		check(t, cmd.Wait())
	}
	slow.wantOneDownload(t, s)
}

func TestTheNextPullClearsUpAfterAKill(t *testing.T) {
	slow, s := newSlowImage(t), NewStore(t.TempDir())
	cmd := slow.spawn(t, s, 0)
	slow.awaitHalf(s)
	check(t, cmd.Process.Kill())
	wantError(t, cmd.Wait(), "killed")
	_, err := s.Pull(t.Context(), "oci:"+t.TempDir(), nil)
	wantError(t, err, "not an OCI layout")
	wantNothingStored(t, s)
}

func TestALoneCancelledPullLeavesNothing(t *testing.T) {
	slow, s := newSlowImage(t), NewStore(t.TempDir())
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		slow.awaitHalf(s)
		cancel()
	}()
	_, err := s.Pull(ctx, slow.ref, nil)
	wantError(t, err, "canceled")
	wantNothingStored(t, s)
}

func TestAStalledDownloadIsResumed(t *testing.T) {
	slow, s := newSlowImage(t), NewStore(t.TempDir())
	s.stall = 2 * time.Second
	wantTree(t, mustPull(t, s, slow.ref), listing{"big": plainFile + " " + slowBody})
	if sent := slow.sent.Load(); sent >= slow.size*3/2 {
		t.Errorf("the registry sent %d bytes of a layer of %d", sent, slow.size)
	}
}

func TestASilentRegistryEndsThePull(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	ref := r.push(t, "app", imageOf())
	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		<-req.Context().Done()
		return true
	})
	s.stall = 50 * time.Millisecond
	_, err := s.Pull(t.Context(), ref, nil)
	wantError(t, err, "sent nothing for 50ms")
}

func TestARegistryThatIgnoresRanges(t *testing.T) {
	r, img := newFaultyRegistry(t, httptest.NewServer), imageOf(files{{Name: "big", Body: slowBody}})
	ref, layer := r.push(t, "app", img), must(img.Layers())[0]
	var broke atomic.Bool
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		req.Header.Del("Range")
		if strings.HasSuffix(req.URL.Path, must(layer.Digest()).Hex) && !broke.Swap(true) {
			must(io.CopyN(w, must(layer.Compressed()), 100<<10))
			panic(http.ErrAbortHandler)
		}
		return false
	})
	wantTree(t, mustPull(t, NewStore(t.TempDir()), ref), listing{"big": plainFile + " " + slowBody})
}
