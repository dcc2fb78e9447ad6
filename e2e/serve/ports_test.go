//go:build e2e

package serve_test

import (
	"context"
	"io"
	"net/http"
	"syscall"
	"testing"
)

func TestPublicPorts(t *testing.T) {
	s := serve(t, "--api-key-file", write(t, "keys", alice+" name=alice public_ports=true\n"+bob+" name=bob"))
	listening := func(key, body string) sandbox {
		b := s.create(key, body)
		s.sh(b, `mkdir -p /tmp/www/cgi-bin; cd /tmp/www; printf '#!/bin/sh\nprintf "HTTP/1.0 200 OK\\r\\n\\r\\n"; env' >cgi-bin/env; chmod +x cgi-bin/env
for port in 8080 49999; do httpd -p 127.0.0.1:$port </dev/null >/dev/null 2>&1; done`)
		return b
	}
	visit := func(b sandbox, port string, headers ...string) reply {
		return s.do("GET /cgi-bin/env", "", append(headers, "Host", port+"-"+b.ID+".sandboxes.test")...)
	}
	public := listening(alice, `{"network": {"maskRequestHost": "app.test:${PORT}"}}`)
	visit(public, "8080").want(http.StatusOK, "HTTP_HOST=app.test:8080")
	visit(public, "49983").want(http.StatusUnauthorized)
	visit(public, "49999").want(http.StatusForbidden)
	visit(public, "49999", "E2b-Traffic-Access-Token", public.TrafficToken).want(http.StatusOK)
	visit(s.create(alice, `{"network": {"allowPublicTraffic": false}}`), "8080").want(http.StatusForbidden)
	visit(s.create(bob, `{}`), "8080").want(http.StatusForbidden)

	s.as(alice, "POST "+public.path()+"/pause", "").want(http.StatusNoContent)
	visit(public, "8080").want(http.StatusBadGateway, "paused")
	waking := listening(alice, `{"autoResume": {"enabled": true}}`)
	s.as(alice, "POST "+waking.path()+"/pause", "").want(http.StatusNoContent)
	visit(waking, "8080").want(http.StatusOK)

	s.stop(syscall.SIGTERM)
	s.args = append(s.args, "--api-key-file", write(t, "keys", alice+" name=alice"))
	s.start()
	visit(waking, "8080").want(http.StatusForbidden)
}

func TestAPortMayAnswerBeforeItHasTheWholeRequest(t *testing.T) {
	s := serve(t)
	b := s.create(alice, "")
	const echo = `while read -r line && [ ${#line} -gt 1 ]; do :; done; printf "HTTP/1.0 200 OK\r\n\r\ngot "; head -c 4`
	s.sh(b, "nc -ll -p 8000 -e sh -c '"+echo+"' </dev/null >/dev/null 2>&1 & until netstat -ltn | grep -q :8000; do sleep 0.1; done")

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	body, send := io.Pipe()
	context.AfterFunc(ctx, func() { send.Close() })
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL, body)
	must(t, err)
	request.ContentLength = 4
	request.Header = http.Header{"E2b-Sandbox-Id": {b.ID}, "E2b-Sandbox-Port": {"8000"}, "X-Access-Token": {b.AccessToken}}
	response, err := s.http.Do(request)
	must(t, err)
	defer response.Body.Close()
	_, err = io.WriteString(send, "late")
	must(t, err)
	if got, err := io.ReadAll(response.Body); string(got) != "got late" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
