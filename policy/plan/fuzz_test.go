package plan

import (
	"fmt"
	"math"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"
	"time"
)

func FuzzParseHost(f *testing.F) {
	for _, seed := range []string{"API.test.", "bücher.example", "xn--a.test", "[::ffff:1.2.3.4]", "１.2.3.4"} {
		f.Add(seed)
	}
	plain := regexp.MustCompile(`^[a-z0-9_.:-]{1,253}$`)
	f.Fuzz(func(t *testing.T, s string) {
		host, err := ParseHost(s)
		if err != nil {
			return
		}
		if again, err := ParseHost(string(host)); again != host || !plain.MatchString(string(host)) {
			t.Errorf("%q became %q, then %q, %v", s, host, again, err)
		}
	})
}

func FuzzParseDestination(f *testing.F) {
	for _, seed := range []string{"*.a.test:1-2", "https://a.test/", "[2001:db8::/32]:*", "10.0.0.0/8:22", "*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		d, err := ParseDestination(s)
		if err != nil {
			return
		}
		if again, err := ParseDestination(d.String()); again != d || !d.Within([]Destination{d}) {
			t.Errorf("%q became %q, then %q, %v", s, d, again, err)
		}
	})
}

// Whatever a path rule permits stays under its prefix on a server that decodes
// and cleans as eagerly as any does.
func FuzzPathRule(f *testing.F) {
	for _, seed := range []string{"/ok/a", "/ok/%2e%2e/no", "/ok/..;/no", "/ok/a%2Fb", `/ok/..\no`, "/ok/%25"} {
		f.Add(seed)
	}
	rules, parameters := []Rule{{Paths: []string{"/ok/**"}}}, regexp.MustCompile(`;[^/]*`)
	f.Fuzz(func(t *testing.T, sent string) {
		if ok, _ := permits(rules, "GET", sent); !ok {
			return
		}
		seen := sent
		for range 3 {
			if decoded, err := url.PathUnescape(seen); err == nil {
				seen = decoded
			}
		}
		seen = path.Clean(parameters.ReplaceAllString(strings.ReplaceAll(seen, `\`, "/"), ""))
		if !strings.HasPrefix(seen+"/", "/ok/") {
			t.Errorf("%q is permitted, and a server sees %q", sent, seen)
		}
	})
}

func FuzzParseSize(f *testing.F) {
	for _, text := range []string{"0", "512MiB", "1.5 gib", ".5k", "8388607.99T", "99999999999999999999b"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			return
		}
		if exact, err := ParseSize(fmt.Sprintf("%dB", size)); err != nil || exact != size {
			t.Errorf("%d bytes are read as %d, %v", size, exact, err)
		}
		// The largest are rounded up to more than fits.
		if shown, err := ParseSize(size.String()); size < math.MaxInt64-TiB && (err != nil || math.Abs(float64(shown-size)) > float64(size)/100) {
			t.Errorf("%d is shown as %s, which is read as %d, %v", size, size, shown, err)
		}
	})
}

func FuzzParseDuration(f *testing.F) {
	for _, text := range []string{"0", "90s", "1h30m", "5 minutes", "1.5d", "106751d 1d"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := ParseDuration(text)
		if d < 0 {
			t.Errorf("got %d", d)
		}
		if theirs, theirErr := time.ParseDuration(text); err == nil && theirErr == nil && (d-theirs).Abs() > time.Microsecond {
			t.Errorf("got %v, and package time %v", d, theirs)
		}
		if again, err := ParseDuration(FormatDuration(d)); d >= time.Millisecond && (err != nil || again != d) {
			t.Errorf("%v is shown as %s, which is read as %v, %v", d, FormatDuration(d), again, err)
		}
	})
}
