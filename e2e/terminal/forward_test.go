//go:build e2e

package terminal_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
)

// listeners returns the addresses on which anything in the testbed, the node included, listens.
func listeners(t *testing.T) map[string]bool {
	found := map[string]bool{}
	for line := range strings.Lines(read(t, "/proc/net/tcp") + read(t, "/proc/net/tcp6")) {
		if fields := strings.Fields(line); fields[3] == "0A" {
			found[fields[1]] = true
		}
	}
	return found
}

func get(url string) (string, error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return string(body), err
}

func (b box) testForward(t *testing.T) {
	b.sh(t, `mkdir /www; echo hello >/www/index.html; httpd -p 127.0.0.1:80 -h /www
		nc -ll -p 7 -e wc -c </dev/null >/dev/null 2>&1 &`)
	b.awaitShell(t, "netstat -ltn | grep -q ':7 '")
	before := len(listeners(t))

	var output, complaints local.Buffer
	cmd := target.Command(t, b.Argv("forward", b.name, "8080:80", "0:7", "8081")...)
	cmd.Stdout, cmd.Stderr = &output, &complaints
	must(t, cmd.Start())
	awaitText(t, &output, "127.0.0.1:8081 -> dev:8081\n")

	var clients errgroup.Group
	for range 8 {
		clients.Go(func() error {
			if body, err := get("http://127.0.0.1:8080/"); err != nil || body != "hello\n" {
				return fmt.Errorf("got %q, %v", body, err) //nolint:errorlint // it may be nil
			}
			return nil
		})
	}
	must(t, clients.Wait())
	equal(t, len(listeners(t)), before+3) // forward's own, and none of the node's

	// This server answers only at the end of its input.
	conn, err := net.Dial("tcp", strings.Fields(output.String())[3])
	must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, randomBytes(1<<20))
	must(t, err)
	must(t, conn.(*net.TCPConn).CloseWrite())
	count, err := io.ReadAll(conn)
	must(t, err)
	equal(t, string(count), "1048576\n")

	if _, err := get("http://127.0.0.1:8081/"); err == nil {
		t.Error("a port on which nothing listens answered")
	}
	awaitText(t, &complaints, "nothing in the sandbox listens on port 8081")

	if b.Nomad != nil {
		b.Nomad.StopClient(syscall.SIGTERM)
		must(t, b.Nomad.StartClient(t.Context()))
		eventually(t, func() error {
			if _, err := get("http://127.0.0.1:8080/"); err != nil {
				return fmt.Errorf("%w; forward said:\n%s", err, &complaints)
			}
			return nil
		})
	}
	must(t, cmd.Process.Signal(syscall.SIGINT))
	must(t, cmd.Wait())
}
