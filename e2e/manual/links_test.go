//go:build e2e

package manual_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
)

var (
	link        = regexp.MustCompile(`\]\(([^)#\s]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the names that GitHub gives a page's headings.
func anchors(page manual.Page) (names []string) {
	for _, h := range heading.FindAllStringSubmatch(page.Prose, -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return names
}

func TestLinksLeadSomewhere(t *testing.T) {
	m := pages(t)
	for _, page := range m {
		for _, l := range link.FindAllStringSubmatch(page.Prose, -1) {
			target, anchor := page.Path, l[2]
			if strings.Contains(l[1], "://") {
				continue
			} else if l[1] != "" {
				target = filepath.Join(filepath.Dir(page.Path), l[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s.md links to %s: %v", page.Name, l[1], err)
			} else if name := strings.TrimSuffix(filepath.Base(target), ".md"); anchor != "" && !slices.Contains(anchors(m.Page(name)), anchor) {
				t.Errorf("%s.md links to #%s, and %s.md has no such heading", page.Name, anchor, name)
			}
		}
	}
}
