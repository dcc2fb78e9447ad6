// Package testregistry runs a real OCI registry for a test.
package testregistry

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// Start returns the address of a registry on loopback, and the directory of its storage.
func Start(t *testing.T) (address, storage string) {
	t.Helper()
	dir := t.TempDir()
	config, storage := filepath.Join(dir, "config.yml"), filepath.Join(dir, "data")
	if err := os.WriteFile(config, fmt.Appendf(nil, "version: 0.1\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: '127.0.0.1:0'}\n", storage), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "docker-registry"), "serve", config)
	cmd.Env = []string{"OTEL_TRACES_EXPORTER=none"}
	logs, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	for lines := bufio.NewScanner(logs); lines.Scan(); {
		if m := regexp.MustCompile(`listening on ([\d.:]+)`).FindStringSubmatch(lines.Text()); m != nil {
			go func() { _, _ = io.Copy(io.Discard, logs) }()
			return m[1], storage
		}
	}
	t.Fatal("docker-registry ended before it listened")
	return "", ""
}
