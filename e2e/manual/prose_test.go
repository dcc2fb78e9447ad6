//go:build e2e

package manual_test

import (
	"regexp"
	"strings"
	"testing"
)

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
