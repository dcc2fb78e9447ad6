//go:build e2e

// Package manual_test holds the README and docs/ to the product. The scripts in testdata
// run the examples, under namespace isolation, among stand-ins for the hosts that they name.
package manual_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// inCheckout returns the absolute form of a path in the checkout.
func inCheckout(t *testing.T, path string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("../..", path))
	must(t, err)
	return path
}

func pages(t *testing.T) manual.Manual {
	t.Helper()
	m, err := manual.Read(inCheckout(t, "."))
	must(t, err)
	return m
}

// sources returns the text of the checkout's Go files: those that are tests, and the others.
func sources(t *testing.T) (tests, product string) {
	t.Helper()
	var testText, productText strings.Builder
	must(t, filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == ".tools" || entry.Name() == ".git"):
			return fs.SkipDir
		case strings.HasSuffix(path, "_test.go"):
			testText.WriteString(read(t, path))
		case strings.HasSuffix(path, ".go"):
			productText.WriteString(read(t, path))
		}
		return nil
	}))
	return testText.String(), productText.String()
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
