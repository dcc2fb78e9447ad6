//go:build e2e

package admit_test

import (
	"bytes"
	"crypto/tls"
	"os"
	"strings"
	"testing"
)

func TestRenewedCertificateIsServedWithNoRestart(t *testing.T) {
	begin(t)
	dir := t.TempDir()
	install := func(name, suffix string) {
		data, err := os.ReadFile(certs + name + suffix)
		must(t, err)
		must(t, os.WriteFile(dir+"/own"+suffix, data, 0o600))
	}
	const old, renewed = "global-server-nomad", "global-cli-nomad"
	install(old, ".pem")
	install(old, "-key.pem")
	p := startProxy(t, "--tls-cert", dir+"/own.pem", "--tls-key", dir+"/own-key.pem")
	wantServed := func(name string) {
		t.Helper()
		want, err := tls.LoadX509KeyPair(certs+name+".pem", certs+name+"-key.pem")
		must(t, err)
		conn, err := tls.Dial("tcp", strings.TrimPrefix(p.address, "https://"), &tls.Config{InsecureSkipVerify: true}) // it is compared whole
		must(t, err)
		defer conn.Close()
		if got := conn.ConnectionState().PeerCertificates[0]; !bytes.Equal(got.Raw, want.Certificate[0]) {
			t.Errorf("got the certificate of %s, want %s", got.Subject, name)
		}
	}

	wantServed(old)
	install(renewed, ".pem")
	wantServed(old)
	p.awaitLog(t, "the certificate cannot be used")
	install(renewed, "-key.pem")
	wantServed(renewed)
}
