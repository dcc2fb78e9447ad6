package policy

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"
)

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
		if again, err := ParseDuration(formatDuration(d)); d >= time.Millisecond && (err != nil || again != d) {
			t.Errorf("%v is shown as %s, which is read as %v, %v", d, formatDuration(d), again, err)
		}
	})
}

// FuzzParseImage shows that the form which the policy judges is the one that is pulled.
func FuzzParseImage(f *testing.F) {
	for _, text := range []string{"python", "Index.Docker.io/a/b:1", "[::1]:5000/a@sha256:" + strings.Repeat("0", 64), "oci:/images/..:tag", "dir:/a//b/../c", "dir:/a/.. /"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		img, err := parseImage(text)
		if err != nil {
			return
		}
		if again, err := parseImage(img.String()); err != nil || again != img || strings.Contains(img.path+"/", "/../") {
			t.Errorf("%#v is read again as %#v, %v", img, again, err)
		}
	})
}

func FuzzProbesAndCases(f *testing.F) {
	f.Add("post https://a.test/b%2f", testdata(f, "job.hcl"))
	f.Add("[::1]:5432", "case \"a\" {\n}\n")
	f.Fuzz(func(t *testing.T, text, cases string) {
		probe, probeErr := ParseProbe(text)
		if probeErr == nil && (probe.To.Port == 0 || (probe.Method == "") != (probe.Path == "")) {
			t.Errorf("got %+v", probe)
		}
		_, casesErr := ParseCases("cases.hcl", []byte(cases))
		if message := fmt.Sprint(probeErr, casesErr); strings.ContainsAny(message, "\x00\x1b\r") {
			t.Errorf("a control character reached the message %q", message)
		}
	})
}
