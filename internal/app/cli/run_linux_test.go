package cli

import (
	"fmt"
	"strings"
	"testing"
)

func TestParsePort(t *testing.T) {
	for text, want := range map[string]string{
		"8080:80":         "127.0.0.1:8080 80",
		"0.0.0.0:8080:80": "0.0.0.0:8080 80",
		"[::1]:8080:80":   "[::1]:8080 80",
		"":                "", "80": "", ":80": "", "80:": "", "0:80": "", "80:0": "", "80:65536": "", "host:80:80": "",
	} {
		got := ""
		if port, err := parsePort(text); err == nil {
			got = fmt.Sprint(port.Host, port.Guest)
		}
		if got != want {
			t.Errorf("parsePort(%q) = %q, want %q", text, got, want)
		}
	}
}

// FuzzPorts shows that nothing listens beyond loopback unless an address is given.
func FuzzPorts(f *testing.F) {
	for _, text := range []string{"80", ":80", "8080:80", "localhost:1:2", "[::1]:8080:80", "0.0.0.0:0:65536"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		addressed := strings.Count(text, ":") > 1
		if port, err := parsePort(text); err == nil {
			again, err := parsePort(fmt.Sprint(port.Host, ":", port.Guest))
			if err != nil || again.Host != port.Host || port.Guest == 0 || !addressed && !port.Host.Addr().IsLoopback() {
				t.Errorf("--publish gives %+v, and then %+v, %v", port, again, err)
			}
		}
		if local, port, err := parseForward(text); err == nil && (port == 0 || !addressed && !local.Addr().IsLoopback()) {
			t.Errorf("forward gives %v and %d", local, port)
		}
	})
}
