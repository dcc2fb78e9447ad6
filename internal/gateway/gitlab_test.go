package gateway

import (
	"encoding/json"
	"net/url"
	"testing"
)

const asJSON, asForm = "application/json", "application/x-www-form-urlencoded"

func TestFindQuickAction(t *testing.T) {
	for _, c := range []struct{ query, mediaType, body, want string }{
		{"", asJSON, `{"description": "See\n/usr/bin/env and a /merge.\n` + "`/merge`" + `"}`, ""},
		{"title=a%2Fb", "", "", ""},
		{"", asJSON, `{"body": "Done.\n/merge"}`, "/merge"},
		{"", asJSON, `{"n": 1e999, "body": "\u002fMer\rge\r\n", "body": "x"}`, "/Merge"},
		{"", asJSON, `{"body": "x\r/rebase"}`, "/rebase"},
		{"", asJSON, `{"a": [{"b": "\u0000 /create_merge_request main"}]}`, "/create_merge_request"},
		{"", asForm, "body=x&body=%2Fmerge", "/merge"},
		{"body=/merge", asJSON, "{}", "/merge"},
	} {
		if got, err := findQuickAction(c.query, c.mediaType, []byte(c.body)); got != c.want || err != nil {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
	for _, c := range [][2]string{{"multipart/form-data", "x"}, {"", "body=/merge"}, {asJSON, `{/**/"body": "/merge"}`}, {asForm, "a=b;body=/merge"}} {
		if _, err := findQuickAction("", c[0], []byte(c[1])); err == nil {
			t.Errorf("%q was taken for readable", c)
		}
	}
}

func FuzzFindQuickAction(f *testing.F) {
	f.Add("a\r", `{"b": 1}`)
	f.Fuzz(func(t *testing.T, before, after string) {
		_, _ = findQuickAction(before, asJSON, []byte(after))
		text := before + "\n/merge\n" + after
		object, _ := json.Marshal(map[string]string{"body": text})
		for mediaType, body := range map[string][]byte{asJSON: object, asForm: []byte("body=" + url.QueryEscape(text))} {
			if action, err := findQuickAction("", mediaType, body); action == "" {
				t.Errorf("none was found in %q (%v)", body, err)
			}
		}
	})
}
