//go:build e2e

package serve_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"
)

func TestLogs(t *testing.T) {
	s := serve(t)
	b := s.create(alice, `{}`)
	s.sh(b, "echo first")
	s.sh(b, "wget -q http://denied.test/")
	s.as(bob, "GET "+b.path()+"/logs", "").want(http.StatusNotFound)
	s.as(alice, "GET /v2"+b.path()+"/logs?level=loud", "").want(http.StatusBadRequest, "level takes")
	s.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)

	type event struct {
		Timestamp time.Time
		Level     string
	}
	events := func(query string, phrases ...string) []event {
		var page struct{ Logs []event }
		s.as(alice, "GET /v2"+b.path()+"/logs?"+query, "").want(http.StatusOK, phrases...).into(&page)
		return page.Logs
	}
	s.as(alice, "GET "+b.path()+"/logs", "").want(http.StatusOK, "echo first", `\"logger\":\"session\"`)
	s.as(bob, "GET "+b.path()+"/logs", "").want(http.StatusNotFound)
	if got := events("level=warn&limit=1", "denied.test"); len(got) != 1 || got[0].Level != "warn" {
		t.Errorf("the first warning is %+v", got)
	}
	if got := events("level=info&search=echo+first"); len(got) != 1 {
		t.Errorf("a search for one command found %+v", got)
	}
	last := events("direction=backward&limit=1", `"logger":"end"`)[0]
	if got := events(fmt.Sprint("cursor=", last.Timestamp.UnixMilli()+1)); len(got) > 0 {
		t.Errorf("after the last event come %+v", got)
	}
}
