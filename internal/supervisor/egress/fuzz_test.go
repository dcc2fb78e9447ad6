package egress

import (
	"errors"
	"net/url"
	"reflect"
	"strings"
	"testing"
)

func FuzzParseProxy(f *testing.F) {
	f.Add("http://user:p%0d%0ass@proxy.test:3128", ".corp.test,10.0.0.0/8")
	f.Add("http://[::1]:0", "*")
	f.Fuzz(func(t *testing.T, rawURL, noProxy string) {
		p, err := parseProxy(rawURL, []string{noProxy})
		if err != nil && !errors.Is(err, errProxyURL) {
			t.Errorf("an error of its own could show the password: %v", err)
		}
		if p != nil && (p.port == 0 || strings.ContainsAny(p.authorization, "\r\n")) {
			t.Errorf("got %+v", p)
		}
	})
}

// FuzzWithParameter shows that a workload cannot keep a key of its own beside the operator's.
func FuzzWithParameter(f *testing.F) {
	f.Add("a=1&key=mine&%6bey=mine&key&&b=%zz", "se cret&a=2")
	f.Fuzz(func(t *testing.T, query, secret string) {
		got, _ := url.ParseQuery(withParameter(query, "key", secret)) // it skips what it cannot read
		want, _ := url.ParseQuery(query)
		if want.Set("key", secret); !reflect.DeepEqual(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
