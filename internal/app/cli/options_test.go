package cli

import (
	"fmt"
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
