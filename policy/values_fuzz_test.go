package policy

import (
	"fmt"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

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
		testRequest, requestErr := plan.ParseTestRequest(text)
		if requestErr == nil && (testRequest.To.Port == 0 || (testRequest.Method == "") != (testRequest.Path == "")) {
			t.Errorf("got %+v", testRequest)
		}
		_, casesErr := ParseCases("cases.hcl", []byte(cases))
		if message := fmt.Sprint(requestErr, casesErr); strings.ContainsAny(message, "\x00\x1b\r") {
			t.Errorf("a control character reached the message %q", message)
		}
	})
}
