package gateway

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

// The steps are a transport's and a server's, in the order that a quick upstream gives them.
func TestUploadStaysEndedOnceTheReplyHasBegun(t *testing.T) {
	result := make(chan error, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var uploading atomic.Bool
		uploading.Store(true)
		body := uploadBody{r.Body, &uploading}
		_, _ = io.CopyN(io.Discard, body, r.ContentLength)
		w.(http.Flusher).Flush()
		_, err := io.Copy(io.Discard, body)
		result <- err
	}))
	defer server.Close()
	res, err := server.Client().Post(server.URL, "", strings.NewReader("{}"))
	if err != nil {
		t.Fatal(err)
	}
	defer res.Body.Close()
	if err := <-result; err != nil {
		t.Errorf("looking for more of the body: %v", err)
	}
}
