package plan

import (
	"strings"
	"testing"
	"time"
)

// wantError fails unless err mentions every phrase.
func wantError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error, want one with %q", phrases)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("error lacks %q:\n%v", phrase, err)
		}
	}
}

func TestParseHost(t *testing.T) {
	for in, want := range map[string]Host{
		"API.Example.Test.":       "api.example.test",
		"Bücher.example":          "xn--bcher-kva.example",
		"XN--BCHER-KVA.example":   "xn--bcher-kva.example",
		"faß.example":             "xn--fa-hia.example",
		"ｅｘａｍｐｌｅ。test":            "example.test",
		"_acme.r3---sn-x.example": "_acme.r3---sn-x.example",
		"db":                      "db",
		"192.0.2.1.":              "192.0.2.1",
		"[2001:DB8:0::1]":         "2001:db8::1",
		"::ffff:127.0.0.1":        "127.0.0.1",
	} {
		if got, err := ParseHost(in); got != want || err != nil {
			t.Errorf("ParseHost(%q) = %q, %v, want %q", in, got, err, want)
		}
	}
	for _, in := range []string{
		"", ".", "a..test", "a.test..", " a.test", "a.test:443", "a.test/", "*.test", "-a.test", "a\x00.test", "a\n.test", "\xff.test",
		"127.1", "2130706433", "0x7f000001", "010.0.0.1", "256.0.0.1", "fe80::1%eth0", "[a.test]",
		strings.Repeat("a", 64) + ".test", strings.Repeat("a.", 126) + "test",
	} {
		if got, err := ParseHost(in); err == nil {
			t.Errorf("ParseHost(%q) = %q, want an error", in, got)
		}
	}
}

func TestParseDestination(t *testing.T) {
	for in, want := range map[string]string{
		"  PyPI.org.\t\t":         "pypi.org",
		"*.Example.test:22":       "*.example.test:22",
		"a.test:8000-8099":        "a.test:8000-8099",
		"a.test:1-65535":          "a.test:*",
		"*":                       "*",
		"*:*":                     "*:*",
		"a.test/":                 "a.test",
		"HTTPS://a.test/":         "a.test:443",
		"http://a.test:8080":      "a.test:8080",
		"postgres://db.test:5432": "db.test:5432",
		"10.0.0.0/8:22":           "10.0.0.0/8:22",
		"192.0.2.1/32":            "192.0.2.1",
		"2001:db8::/32":           "2001:db8::/32",
		"[2001:db8::/32]:22":      "[2001:db8::/32]:22",
		"https://[2001:db8::1]/":  "[2001:db8::1]:443",
		"::ffff:10.0.0.0/104":     "10.0.0.0/8",
	} {
		if got, err := ParseDestination(in); got.String() != want || err != nil {
			t.Errorf("parseDestination(%q) = %q, %v, want %q", in, got, err, want)
		}
	}
	for in, want := range map[string]string{
		"https://pypi.org/simple": `write "pypi.org", and restrict paths`,
		"https://10.0.0.0/8":      "cannot have a path",
		"a.test, b.test":          "no space or comma",
		".example.test":           `write "*.example.test"`,
		"api-*.example.test":      "whole labels",
		"10.1.*":                  "whole labels",
		"10.1.2.3/16":             `write "10.1.0.0/16" for the range`,
		"10.0.0.0/33":             "CIDR",
		"a.test:0":                "1 to 65535",
		"a.test:":                 "1 to 65535",
		"a.test:90-80":            "rising range",
		"mysql://db.test":         `"db.test:PORT"`,
		"":                        "empty",
	} {
		t.Run(in, func(t *testing.T) {
			_, err := ParseDestination(in)
			wantError(t, err, want)
		})
	}
}

func TestAPastedPasswordIsNotRepeated(t *testing.T) {
	_, err := ParseDestination("https://me:hunter2@git.test")
	wantError(t, err, "git.test")
	if strings.Contains(err.Error(), "hunter2") {
		t.Errorf("error has the password: %v", err)
	}
}

func TestSizes(t *testing.T) {
	for in, want := range map[string]string{
		"2G": "2GiB", "2GB": "2GiB", "2GiB": "2GiB", " 2\u00a0gib ": "2GiB", "2Gi": "2GiB", "512m": "512MiB",
		"1.5g": "1.5GiB", ".5k": "512B", "100 bytes": "100B", "100MiB": "100MiB", "010k": "10KiB", "0": "0B", "1000000b": "976.56KiB",
	} {
		if got, err := ParseSize(in); got.String() != want || err != nil {
			t.Errorf("ParseSize(%q) = %v, %v, want %s", in, got, err, want)
		}
	}
	for in, want := range map[string]string{
		"512": "no unit: write 512MiB", "1,5G": "not a size", "-1G": "not a size", "": "not a size", "2 gigs": "not a size", "9999999999T": "too large",
	} {
		_, err := ParseSize(in)
		wantError(t, err, want)
	}
}

func TestDurations(t *testing.T) {
	for in, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "1h30m": 90 * time.Minute, "1H 30M": 90 * time.Minute, "1.5 hours": 90 * time.Minute,
		"1d": 24 * time.Hour, "1d12h": 36 * time.Hour, "250ms": time.Second / 4, "30m0s": 30 * time.Minute, "0": 0,
	} {
		got, err := ParseDuration(in)
		if got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v, want %v", in, got, err, want)
		}
		if again, _ := ParseDuration(FormatDuration(want)); again != want {
			t.Errorf("%v is written %s", want, FormatDuration(want))
		}
	}
	for in, want := range map[string]string{
		"30": "no unit: write 30s", "1h30": "no unit", "1:30": "not a duration", "-5s": "not a duration", "": "not a duration",
		"1 month": "not a duration", "100000d100000d": "too long",
	} {
		_, err := ParseDuration(in)
		wantError(t, err, want)
	}
}
