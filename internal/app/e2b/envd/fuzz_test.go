package envd

import (
	"crypto/sha256"
	"encoding/base64"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

// FuzzHandler has both the caller and the guest say anything. Nothing may panic or hang,
// and a guest's refusal may not pass for success.
func FuzzHandler(f *testing.F) {
	const info = "1{\"path\": \"/a\", \"size\": 4, \"pid\": 7}\n"
	targets := append(slices.Sorted(maps.Keys(procedures)), filesPath+"?path=a")
	for i := range targets {
		f.Add(uint8(i), true, "application/json", `{"path": "a"}`, info+"1[{}]\n1[]")
		f.Add(uint8(i), true, "application/json", `{"process": {"pid": 7}, "input": {"stdin": "YQ=="}}`, "2[limit] no")
		f.Add(uint8(i), true, "application/connect+json", "\x00\x00\x00\x00\x17"+`{"process":{"cmd":"a"}}`, info+"4out\n1{}")
	}
	files := uint8(len(targets) - 1)
	f.Add(files, false, "bytes=1-2", "", info+"4text\n4")
	f.Add(files, true, "multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=file\r\n\r\ntext\r\n--b--", info+info)
	f.Fuzz(func(t *testing.T, which uint8, post bool, header, body, frames string) {
		guest := fuzztest.Peer(t, frames,
			string(interact.Start), string(interact.Attach), string(interact.Processes), string(interact.Input), string(interact.Stat),
			string(interact.List), string(interact.Read), string(interact.Write), string(interact.Watch), string(interact.Changes))
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, targets[int(which)%len(targets)], strings.NewReader(body))
		if r.Header.Set("Range", header); post {
			r.Method, r.Header = http.MethodPost, http.Header{"Content-Type": {header}}
		}
		defer func() {
			if cause := recover(); cause != nil && cause != http.ErrAbortHandler { //nolint:errorlint // as net/http tests it
				panic(cause)
			}
		}()
		w := httptest.NewRecorder()
		Handler{Guest: interact.NewClient(guest)}.ServeHTTP(w, r)
		if r.URL.Path == filesPath && strings.HasPrefix(frames, "2") && w.Code < http.StatusBadRequest {
			t.Errorf("a refusal became status %d", w.Code)
		}
	})
}

// FuzzSigned shows that a signed URL opens one file, to one user, for one operation.
func FuzzSigned(f *testing.F) {
	f.Add("a", "user", "a", "user", false)
	f.Add("a:write:root:b", "", "a", "root:b:read:", true)
	f.Add("a:read:b", "", "a", "b:read:", false)
	f.Fuzz(func(t *testing.T, path, user, otherPath, otherUser string, write bool) {
		sum := sha256.Sum256([]byte(path + ":read:" + user + ":token"))
		opens := func(method, path, user string) bool {
			query := url.Values{"path": {path}, "username": {user}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}
			return Signed(httptest.NewRequest(method, filesPath+"?"+query.Encode(), nil))("token")
		}
		if strings.Contains(user, ":") {
			return // no account has such a name
		}
		if !opens(http.MethodGet, path, user) {
			t.Error("the URL does not open its own file")
		}
		method := map[bool]string{false: http.MethodGet, true: http.MethodPost}[write]
		if opens(method, otherPath, otherUser) && (write || otherPath != path || otherUser != user) {
			t.Error("the URL opens another")
		}
	})
}
