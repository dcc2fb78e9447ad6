package envd

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

func TestSigned(t *testing.T) {
	for _, c := range []struct {
		signed, request string
		want            bool
	}{
		{"a:read::token", "GET /files?path=a", true},
		{"a:write:me:token", "POST /files?path=a&username=me", true},
		{"a:read:1:2:token:9999999999", "GET /files?path=a&username=1:2&signature_expiration=9999999999", true},
		{"a:read::token:1", "GET /files?path=a&signature_expiration=1", false},
		{"a:read::token:1", "GET /files?path=a", false},
		{"a:read::other", "GET /files?path=a", false},
		{"a:read::token", "GET /files?path=b", false},
		{"a:read::token", "POST /files?path=a", false},
		{"a:read:me:token", "GET /files?path=a&username=root", false},
		{"a:write::token", "POST /process.Process/Start?path=a", false},
		{"a:write:x:read::token", "GET /files?path=a:write:x", true},
		{"a:write:x:read::token", "POST /files?path=a&username=x:read:", false},
	} {
		sum := sha256.Sum256([]byte(c.signed))
		method, target, _ := strings.Cut(c.request, " ")
		target += "&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
		if got := Signed(httptest.NewRequest(method, target, nil))("token"); got != c.want {
			t.Errorf("%s with a signature of %s: got %t", c.request, c.signed, got)
		}
	}
}
