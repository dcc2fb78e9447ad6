//go:build e2e

package egress_test

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// A forge serves git at /git/, and indexes for pip, npm, apt, cargo and Go. Each holds one
// package, named as the host's first label is.
type forge struct {
	*testbed.Host
	repository string
}

// newForge starts a forge that answers only the requests with this Authorization.
func newForge(t *testing.T, name, authorization string) forge {
	t.Helper()
	host, root := name+".test", t.TempDir()
	onHost(t, root, "sh", "-ec", `git init -q -b main repo; cd repo; echo "README of $0" >README; git add README
		git -c user.name=t -c user.email=t@t -c commit.gpgSign=false commit -qm first; git clone -q --bare . ../repo.git
		git -C ../repo.git config http.receivepack true; git -C ../repo.git config core.compression 0`, name)

	backend := &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"}, Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1"},
	}
	mux := http.NewServeMux()
	mux.Handle("/{$}", greeting(host))
	mux.Handle("/", http.FileServerFS(indexes(t, name, host)))
	mux.HandleFunc("/git/", func(w http.ResponseWriter, r *http.Request) {
		// CGI needs the length beforehand, and git sends large bodies in chunks.
		body, _ := io.ReadAll(r.Body) // git notices a short one
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		backend.ServeHTTP(w, r)
	})
	return forge{serve(t, testbed.Internet, host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != authorization {
			http.Error(w, "wrong credential", http.StatusTeapot)
			return
		}
		mux.ServeHTTP(w, r)
	})), filepath.Join(root, "repo.git")}
}

func indexes(t *testing.T, name, host string) fstest.MapFS {
	fill := strings.NewReplacer("NAME", name, "HOST", host).Replace
	deb := debianPackage(t, name)
	const manifest = `"name": "@NAME/pkg", "version": "1.0.0"`
	files := fstest.MapFS{}
	for path, content := range map[string]string{
		"pypi/NAME/index.html": fill(`<!DOCTYPE html><a href="NAME-1.0-py3-none-any.whl">NAME-1.0-py3-none-any.whl</a>`),
		"pypi/NAME/NAME-1.0-py3-none-any.whl": zipped(t, fill, map[string]string{
			"NAME.py":                     "print('wheel of NAME')",
			"NAME-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: NAME\nVersion: 1.0\n",
			"NAME-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
			"NAME-1.0.dist-info/RECORD":   "",
		}),
		"npm/@NAME/pkg": fill(`{"name": "@NAME/pkg", "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {` + manifest + `, "dist": {"tarball": "https://HOST/npm/pkg.tgz"}}}}`),
		"npm/pkg.tgz":  tarball(t, "package/package.json", fill(`{`+manifest+`, "description": "tarball of NAME"}`)),
		"apt/NAME.deb": deb,
		"apt/Packages": fill(debianControl) + fmt.Sprintf("Filename: ./%s.deb\nSize: %d\nSHA256: %x\n", name, len(deb), sha256.Sum256([]byte(deb))),

		"cargo/config.json":   fill(`{"dl": "https://HOST/cargo/dl", "api": "https://HOST/cargo"}`),
		"cargo/api/v1/crates": fill(`{"crates": [{"name": "NAME", "max_version": "1.0.0", "description": "crate of NAME"}], "meta": {"total": 1}}`),

		"go/example.test/NAME/@v/v1.0.0.info": `{"Version": "v1.0.0"}`,
		"go/example.test/NAME/@v/v1.0.0.mod":  fill("module example.test/NAME\n"),
		"go/example.test/NAME/@v/v1.0.0.zip":  zipped(t, fill, map[string]string{"example.test/NAME@v1.0.0/README": "module of NAME\n"}),
	} {
		files[fill(path)] = &fstest.MapFile{Data: []byte(content)}
	}
	return files
}

const debianControl = "Package: NAME\nVersion: 1.0\nArchitecture: all\nMaintainer: t <t@t>\nDescription: deb of NAME\n"

func debianPackage(t *testing.T, name string) string {
	dir := t.TempDir()
	onHost(t, dir, "sh", "-ec", `umask 022; mkdir -p p/DEBIAN; printf %s "$0" >p/DEBIAN/control; dpkg-deb -Znone -b p p.deb`,
		strings.ReplaceAll(debianControl, "NAME", name))
	return read(t, dir+"/p.deb")
}

func zipped(t *testing.T, fill func(string) string, files map[string]string) string {
	var b strings.Builder
	archive := zip.NewWriter(&b)
	for path, content := range files {
		w, err := archive.Create(fill(path))
		must(t, err)
		_, err = io.WriteString(w, fill(content))
		must(t, err)
	}
	must(t, archive.Close())
	return b.String()
}

func tarball(t *testing.T, path, content string) string {
	var b strings.Builder
	compressed := gzip.NewWriter(&b)
	archive := tar.NewWriter(compressed)
	must(t, archive.AddFS(fstest.MapFS{path: {Data: []byte(content), Mode: 0o644}}))
	must(t, archive.Close())
	must(t, compressed.Close())
	return b.String()
}

// sshServer runs OpenSSH on port 22, and returns a private key that it lets in.
func sshServer(t *testing.T, h *testbed.Host) (key string) {
	t.Helper()
	dir := t.TempDir()
	for _, name := range []string{"host", "client"} {
		onHost(t, dir, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
	}
	h.ServeSSH(t, 22, "/", "-h", dir+"/host", "-oAuthorizedKeysFile="+dir+"/client.pub", "-oForceCommand=echo hello from sshd")
	return read(t, dir+"/client")
}

// acceptAll serves and then closes each connection, until the listener is closed.
func acceptAll(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

// postgres runs a server on port 5432 that offers TLS and trusts the user "agent".
func postgres(t *testing.T, h *testbed.Host) {
	t.Helper()
	bin := filepath.Dir(installed(t, "/usr/lib/postgresql/*/bin/initdb"))
	nobody, err := user.Lookup("nobody")
	must(t, err)
	id, err := strconv.Atoi(nobody.Uid)
	must(t, err)
	dir, err := os.MkdirTemp("/run", "postgres")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	must(t, os.Chown(dir, id, id))

	cmd := exec.Command("sh", "-ec", `$0/initdb --no-sync --no-locale -U agent data; cd data; umask 077
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -keyout server.key -out server.crt
		echo host all agent all trust >pg_hba.conf
		exec $0/postgres -D . -l -h $1 -k ""`, bin, h.Addr.String())
	cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}}
	daemon(t, h, cmd, "ready to accept connections")
}

// daemon runs a server in the host's network for the length of a test, and waits
// for it to log that it is ready. It returns the path of its log.
func daemon(t *testing.T, h *testbed.Host, cmd *exec.Cmd, ready string) string {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	must(t, h.Do(cmd.Start))
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have failed to start
		_ = cmd.Wait()
	})
	eventually(t, func() error {
		if text := read(t, log.Name()); !strings.Contains(text, ready) {
			return fmt.Errorf("%s is not ready:\n%s", h.Name, text)
		}
		return nil
	})
	return log.Name()
}
