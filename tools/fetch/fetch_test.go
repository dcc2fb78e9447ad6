package main

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/packet"
)

const program = "the genuine program"

func TestHashiCorp(t *testing.T) {
	publisher, stranger := newSigner(t), newSigner(t)
	for _, tc := range []struct {
		name    string
		signer  *openpgp.Entity
		served  string
		wantErr string
	}{
		{"genuine", publisher, program, ""},
		{"signed by a stranger", stranger, program, "signature"},
		{"altered after signing", publisher, "something else", "signed checksum"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := t.TempDir()
			site := hashicorp{serveRelease(t, tc.signer, tc.served), publicKey(t, publisher)}
			checkInstall(t, dir, site.install(t.Context(), dir, "nomad", "1.2.3"), tc.wantErr)
		})
	}
}

// checkInstall expects dir to hold the program alone, or nothing after the wanted error.
func checkInstall(t *testing.T, dir string, err error, wantErr string) {
	t.Helper()
	entries, _ := os.ReadDir(dir)
	if wantErr != "" {
		if err == nil || !strings.Contains(err.Error(), wantErr) || len(entries) != 0 {
			t.Fatalf("got error %v and files %v, want %q and none", err, entries, wantErr)
		}
		return
	}
	check(t, err)
	got, err := os.ReadFile(filepath.Join(dir, "nomad"))
	check(t, err)
	info, err := entries[0].Info()
	check(t, err)
	if string(got) != program || len(entries) != 1 || info.Mode() != 0o755 {
		t.Fatalf("got %q with mode %v among %v", got, info.Mode(), entries)
	}
}

// serveRelease signs the genuine program as nomad 1.2.3, and serves the one it is given.
func serveRelease(t *testing.T, signer *openpgp.Entity, served string) string {
	sums := fmt.Sprintf("%x  nomad.zip\n", sha256.Sum256(archive(t, program)))
	var signature bytes.Buffer
	check(t, openpgp.DetachSign(&signature, signer, strings.NewReader(sums), nil))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch filepath.Base(r.URL.Path) {
		case "index.json":
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"name": "nomad", "version": "1.2.3", "shasums": "sums", "shasums_signature": "nomad_SHA256SUMS.sig",
				"builds": [{"os": "linux", "arch": %q, "filename": "nomad.zip", "url": "http://%s/nomad.zip"}]}`, runtime.GOARCH, r.Host)
		case "sums":
			fmt.Fprint(w, sums)
		case "nomad_SHA256SUMS.sig":
			_, _ = w.Write(signature.Bytes())
		case "nomad.zip":
			_, _ = w.Write(archive(t, served))
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func archive(t *testing.T, content string) []byte {
	var b bytes.Buffer
	w := zip.NewWriter(&b)
	check(t, w.AddFS(fstest.MapFS{"nomad": {Data: []byte(content)}, "LICENSE.txt": {}}))
	check(t, w.Close())
	return b.Bytes()
}

func newSigner(t *testing.T) *openpgp.Entity {
	e, err := openpgp.NewEntity("releases", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	check(t, err)
	return e
}

func publicKey(t *testing.T, e *openpgp.Entity) string {
	var b strings.Builder
	w, err := armor.Encode(&b, openpgp.PublicKeyType, nil)
	check(t, err)
	check(t, e.Serialize(w))
	check(t, w.Close())
	return b.String()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
