//go:build e2e

package serve_test

import (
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
