package envd

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"hash"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// HasExpired reports whether r's URL says that its signature has expired.
func HasExpired(r *http.Request) bool {
	expiry, err := strconv.ParseInt(r.URL.Query().Get("signature_expiration"), 10, 64)
	return err == nil && expiry < time.Now().Unix()
}

// Signed returns a test of whether r is a download or an upload whose URL was signed with
// an access token, and has not expired. Each use of it is cheap, however long the URL.
func Signed(r *http.Request) func(accessToken string) bool {
	never := func(string) bool { return false }
	operation, ok := map[string]string{http.MethodGet: "read", http.MethodPost: "write"}[r.Method]
	if !ok || r.URL.Path != filesPath {
		return never
	}
	query, file := r.URL.Query(), fileOf(r)
	// The fields are joined with nothing to escape a colon, so a path that held the
	// start of the rest could pass for another path, operation and user.
	if user := ":" + file.User; strings.Contains(user, ":read:") || strings.Contains(user, ":write:") {
		return never
	}
	var end string
	if query.Has("signature_expiration") {
		expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil || HasExpired(r) {
			return never
		}
		end = ":" + strconv.FormatInt(expiry, 10)
	}
	signature, start := []byte(query.Get("signature")), sha256.New().(hash.Cloner)
	start.Write([]byte(file.Path + ":" + operation + ":" + file.User + ":"))
	return func(accessToken string) bool {
		sum, err := start.Clone()
		if err != nil || accessToken == "" {
			return false
		}
		sum.Write([]byte(accessToken + end))
		return subtle.ConstantTimeCompare(signature, []byte("v1_"+base64.RawStdEncoding.EncodeToString(sum.Sum(nil)))) == 1
	}
}
