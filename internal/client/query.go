package client

import (
	"fmt"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxQueryTerms is how many hosts, credentials and labels a query may have together.
const maxQueryTerms = 256

// QueryText is a [Query] as a person writes it.
type QueryText struct {
	// Labels are each KEY=VALUE.
	Hosts, Credentials, Labels []string
	Verdict                    string
	// Since and Until are each an age, a date in the local zone, or a time in RFC 3339.
	Since, Until string
}

// IsZero reports whether the text asks for nothing, and so matches every sandbox.
func (t QueryText) IsZero() bool {
	return len(t.Hosts)+len(t.Credentials)+len(t.Labels) == 0 && t.Verdict+t.Since+t.Until == ""
}

// Parse returns the query, for a namespace or, if that is empty, for all. It refuses what
// could match nothing, with a [wire.Invalid] error.
func (t QueryText) Parse(namespace string, now time.Time) (Query, error) {
	q, err := t.parse(now)
	if err != nil {
		return Query{}, wire.Invalid.Errorf("%v", err)
	}
	q.Namespace = namespace
	return q, nil
}

func (t QueryText) parse(now time.Time) (q Query, err error) {
	if n := len(t.Hosts) + len(t.Credentials) + len(t.Labels); n > maxQueryTerms {
		return q, fmt.Errorf("the search has %d hosts, credentials and labels, and the limit is %d", n, maxQueryTerms)
	}
	for _, text := range t.Hosts {
		host, err := plan.ParseDestination(text)
		if err != nil {
			return q, fmt.Errorf("host: %w", err)
		}
		q.Hosts = append(q.Hosts, host)
	}
	for _, text := range t.Credentials {
		name := strings.TrimSpace(text)
		if name == "" || strings.ContainsAny(name, "*, ") {
			return q, fmt.Errorf("credential: %.100q is not the name of one credential", text)
		}
		q.Credentials = append(q.Credentials, name)
	}
	q.Labels, err = parseLabels(t.Labels)
	if err != nil {
		return q, fmt.Errorf("label: %w", err)
	}
	q.Verdict = strings.ToLower(strings.TrimSpace(t.Verdict))
	if q.Verdict != "" && q.Verdict != record.Allow && q.Verdict != record.Deny {
		return q, fmt.Errorf("verdict: %.100q is neither %s nor %s", t.Verdict, record.Allow, record.Deny)
	}
	q.Since, err = parseMoment(t.Since, now)
	if err != nil {
		return q, fmt.Errorf("since: %w", err)
	}
	q.Until, err = parseMoment(t.Until, now)
	switch {
	case err != nil:
		return q, fmt.Errorf("until: %w", err)
	case q.Since.After(now):
		return q, fmt.Errorf("since: %s is in the future", t.Since)
	case !q.Until.IsZero() && !q.Since.Before(q.Until):
		return q, fmt.Errorf("since %s is not earlier than until %s", t.Since, t.Until)
	}
	return q, nil
}

func parseLabels(pairs []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		if name == "" || value == "" {
			return nil, fmt.Errorf("%.100q is not of the form KEY=VALUE", pair)
		}
		if other, repeated := labels[name]; repeated && other != value {
			return nil, fmt.Errorf("no sandbox has two values of %.100q: search for each in turn", name)
		}
		labels[name] = value
	}
	return labels, nil
}

// parseMoment returns the zero time for an empty text.
func parseMoment(text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.ParseInLocation(layout, strings.TrimSpace(text), now.Location()); err == nil {
			return t, nil
		}
	}
	age, err := plan.ParseDuration(text)
	if err != nil {
		return time.Time{}, fmt.Errorf("%.100q is not an age such as 90m or 7d, a date such as 2026-03-01, or a time such as 2026-03-01T14:00:00Z", text)
	}
	return now.Add(-age), nil
}
