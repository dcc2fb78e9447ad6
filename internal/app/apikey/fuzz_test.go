package apikey

import (
	"strings"
	"testing"
)

func FuzzParse(f *testing.F) {
	const secret = "e2b_only-the-caller-knows"
	f.Add("# keys\r\n", ` name="ci" max_sandboxes=3 # ours`+"\nanother-secret-of-some-length namespace=eval")
	f.Add("\xff\xfe", " requests_per_second=0")
	f.Add("another-secret-of-some-length ", " name=a name=a")
	f.Fuzz(func(t *testing.T, before, after string) {
		keys, err := Parse("keys", []byte(before+secret+after))
		if err != nil && strings.Contains(err.Error(), secret) {
			t.Errorf("the error shows the secret: %v", err)
		}
		names := map[string]bool{}
		for _, key := range keys {
			if names[key.Name] || !nameSyntax.MatchString(key.Name) || key.MaxSandboxes < 1 || key.MaxSnapshots < 1 || !key.Allow() {
				t.Errorf("got %+v", key)
			}
			names[key.Name] = true
		}
		for _, guess := range []string{"", "#", secret[:15]} {
			if _, ok := keys.Find(guess); ok {
				t.Errorf("%q is a key", guess)
			}
		}
	})
}
