//go:build e2e

package serve_test

import (
	"net/http"
	"testing"
)

// The key has a name of its own, since other tests leave volumes to Alice's.
func TestVolumes(t *testing.T) {
	serve(t, "--api-key-file", write(t, "keys", alice+" name=no-volumes")).run(t, python, "volumes.py")
}

func TestAVolumeAnswersOnlyToItsKeyAndItsToken(t *testing.T) {
	s := serve(t, "--api-key-file", write(t, "keys", alice+" name=one-volume max_volumes=1\n"+bob+" name=bob"))
	var v struct{ VolumeID, Token string }
	s.as(alice, "POST /volumes", `{"name": "../up"}`).want(http.StatusBadRequest, "name takes")
	s.as(alice, "POST /volumes", `{"name": "hers"}`).want(http.StatusCreated).into(&v)
	s.as(alice, "POST /volumes", `{"name": "second"}`).want(http.StatusTooManyRequests, "max_volumes")

	s.as(bob, "GET /volumes/"+v.VolumeID, "").want(http.StatusNotFound)
	s.as(bob, "DELETE /volumes/"+v.VolumeID, "").want(http.StatusNotFound)
	s.as(bob, "POST /v2/sandboxes", `{"volumeMounts": [{"name": "hers.key-one-volume", "path": "/data"}]}`).want(http.StatusNotFound)
	top := func(token string) reply {
		return s.do("GET /volumecontent/"+v.VolumeID+"/path?path=/", "", "Authorization", "Bearer "+token)
	}
	top(v.Token).want(http.StatusOK, `"directory"`)
	top(alice).want(http.StatusUnauthorized)
	s.as(alice, "DELETE /volumes/"+v.VolumeID, "").want(http.StatusNoContent)
	top(v.Token).want(http.StatusNotFound)
	wantIDs(t, s.running())
}
