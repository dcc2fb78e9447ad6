package client

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func TestAQueryThatCouldMatchNothingIsRefused(t *testing.T) {
	now := time.Date(2026, 3, 8, 12, 0, 0, 0, time.UTC)
	for phrase, text := range map[string]QueryText{
		"host:":      {Hosts: []string{""}},
		"wildcard":   {Hosts: []string{"api.*.com"}},
		"one cred":   {Credentials: []string{"a,b"}},
		"KEY=VALUE":  {Labels: []string{"team"}},
		"two values": {Labels: []string{"team=a", "team=b"}},
		"neither":    {Verdict: "denied"},
		"not an age": {Since: "yesterday"},
		"future":     {Since: "2027-01-01"},
		"earlier":    {Since: "1h", Until: "2h"},
		"limit":      {Hosts: make([]string, maxQueryTerms+1)},
	} {
		if _, err := text.Parse("", now); !errors.Is(err, wire.Invalid) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%+v: got %v, want %q", text, err, phrase)
		}
	}
	q, err := QueryText{Hosts: []string{"HTTPS://PyPI.org/"}, Verdict: "Deny", Since: "7d", Until: "2026-03-02"}.Parse("team", now)
	if got := fmt.Sprintf("%s %s %d %d", q.Hosts, q.Verdict, q.Since.Day(), q.Until.Day()); err != nil || got != "[pypi.org:443] deny 1 2" {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestSpendingIsSummed(t *testing.T) {
	match := func(namespace, job, team string, models ...summary.ModelTotal) Match {
		return Match{Match: records.Match{Subject: records.Subject{Namespace: namespace, Job: job, Labels: map[string]string{"meta.team": team}}, Models: models}}
	}
	big, small := summary.ModelTotal{Model: "big", InputTokens: 100}, summary.ModelTotal{Model: "small", InputTokens: 1}
	matches := []Match{
		match("a", "fix/dispatch-1700000000-0a1b2c3d", "red", big, small), match("a", "fix", "blue", big), match("b", "fix", "", small), match("b", "fix", "red", big),
	}
	matches[3].Unproven = true
	for by, want := range map[string]string{
		"namespace": "a:2:201 b:1:1 ", "job": "a/fix:2:201 b/fix:1:1 ", "model": "big:2:200 small:2:2 ", "label:team": "red:1:101 blue:1:100 :1:1 ",
	} {
		grouping, err := ParseGrouping(by)
		var got []byte
		for _, sum := range grouping.Sum(matches) {
			got = fmt.Appendf(got, "%s:%d:%d ", sum.Group, sum.Sandboxes, sum.InputTokens)
		}
		if err != nil || string(got) != want {
			t.Errorf("by %s: got %q, %v, want %q", by, got, err, want)
		}
	}
}
