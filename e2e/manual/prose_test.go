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

func TestReadmeListsEveryPage(t *testing.T) {
	m := pages(t)
	for _, page := range m {
		if page.Name != "README" && !strings.Contains(m.Page("README").Prose, "(docs/"+page.Name+".md)") {
			t.Errorf("the README does not link to %s.md", page.Name)
		}
	}
}

func TestCitedTestsExist(t *testing.T) {
	tests, _ := sources(t)
	cited := regexp.MustCompile("`((?:Test|Benchmark|Fuzz)[A-Z]\\w*)`")
	for _, page := range pages(t) {
		for _, name := range cited.FindAllStringSubmatch(page.Prose, -1) {
			if !strings.Contains(tests, "\nfunc "+name[1]+"(") {
				t.Errorf("%s.md cites %s, which does not exist", page.Name, name[1])
			}
		}
	}
}

func TestTroubleshootingQuotesTheCode(t *testing.T) {
	_, product := sources(t)
	messages := regexp.MustCompile("(?m)^\\| [^|]+ \\| `([^`]+)` \\| [^|]+ \\|$").FindAllStringSubmatch(pages(t).Page("troubleshooting").Prose, -1)
	if len(messages) == 0 {
		t.Fatal("the page has no messages")
	}
	for _, message := range messages {
		// What varies is a formatting verb, or at least on the same line.
		pattern := strings.ReplaceAll(regexp.QuoteMeta(strings.Trim(message[1], "… ")), "…", ".+")
		if !regexp.MustCompile(pattern).MatchString(product) {
			t.Errorf("Paddock never says %q", message[1])
		}
	}
}
