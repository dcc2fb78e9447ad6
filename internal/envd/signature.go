package envd

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Signed reports whether r is a download or an upload whose URL was signed with a
// sandbox's access token, and has not expired.
func Signed(r *http.Request, accessToken string) bool {
	operation, ok := map[string]string{http.MethodGet: "read", http.MethodPost: "write"}[r.Method]
	if !ok || r.URL.Path != filesPath || accessToken == "" {
		return false
	}
	query, file := r.URL.Query(), fileOf(r)
	// The fields are joined with nothing to escape a colon, so a path that held the
	// start of the rest could pass for another path, operation and user.
	if user := ":" + file.User; strings.Contains(user, ":read:") || strings.Contains(user, ":write:") {
		return false
	}
	fields := []string{file.Path, operation, file.User, accessToken}
	if query.Has("signature_expiration") {
		expiry, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil || expiry < time.Now().Unix() {
			return false
		}
		fields = append(fields, strconv.FormatInt(expiry, 10))
	}
	sum := sha256.Sum256([]byte(strings.Join(fields, ":")))
	want := "v1_" + base64.RawStdEncoding.EncodeToString(sum[:])
	return subtle.ConstantTimeCompare([]byte(query.Get("signature")), []byte(want)) == 1
}
