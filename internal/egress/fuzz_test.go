package egress

import (
	"errors"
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
