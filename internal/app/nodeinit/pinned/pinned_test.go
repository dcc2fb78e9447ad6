package pinned

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
)

const program = "the genuine program"

func TestInstall(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		switch r.URL.Path {
		case "/genuine":
			fmt.Fprint(w, program)
		case "/moved":
			http.Redirect(w, r, "/genuine", http.StatusFound)
		case "/altered":
			fmt.Fprint(w, strings.ToUpper(program))
		case "/endless":
			for err := error(nil); err == nil; {
				_, err = fmt.Fprint(w, program)
			}
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()

	for _, tc := range []struct{ name, offline, wantErr string }{
		{"genuine", "", ""},
		{"moved", "", ""},
		{"altered", "", "pinned SHA-256"},
		{"endless", "", "pinned SHA-256"},
		{"absent", "", "404"},
		{"genuine", "1", "PADDOCK_OFFLINE"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Setenv("PADDOCK_OFFLINE", tc.offline)
			requests.Store(0)
			path := filepath.Join(t.TempDir(), "program")
			p := Program{server.URL + "/" + tc.name, int64(len(program)), fmt.Sprintf("%x", sha256.Sum256([]byte(program)))}
			err := p.Install(t.Context(), path)
			if (requests.Load() == 0) != (tc.offline != "") {
				t.Errorf("the server got %d requests", requests.Load())
			}
			if tc.wantErr != "" {
				left, _ := os.ReadDir(filepath.Dir(path))
				if err == nil || !strings.Contains(err.Error(), tc.wantErr) || len(left) > 0 {
					t.Fatalf("got error %v and files %v, want %q and none", err, left, tc.wantErr)
				}
				return
			}
			if err != nil {
				t.Fatal(err)
			}
			got, _ := os.ReadFile(path)
			if info, err := os.Stat(path); err != nil || string(got) != program || info.Mode() != 0o755 {
				t.Fatalf("installed %q as %v: %v", got, info, err)
			}
		})
	}
}
