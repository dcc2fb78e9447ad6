package apikey

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const secret = "e2b_0123456789abcdef"

func TestOrdinaryVariationsAreOneFile(t *testing.T) {
	const plain = "# keys\n" + secret + " name=ci namespace=rl max_sandboxes=3\n\n" + secret + "0\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		plain, wide, "\ufeff" + plain, strings.TrimSpace(plain),
		strings.ReplaceAll(plain, "\n", "\r\n"), strings.ReplaceAll(plain, "\n", "\r"), strings.ReplaceAll(plain, "\n", " # why\n\t"),
		strings.ReplaceAll(plain, " ", " \t"), strings.Replace(plain, "=ci", `="ci"`, 1),
	} {
		keys, err := Parse("keys", []byte(text))
		key, ok := keys.Find(secret)
		if err != nil || len(keys) != 2 || !ok || key.Name != "ci" || key.Namespace != "rl" || key.MaxSandboxes != 3 {
			t.Fatalf("%q gave %+v of %d keys: %v", text, key, len(keys), err)
		}
		if keys[0].Token("a") == keys[1].Token("a") || key.Token("a") == key.Token("b") {
			t.Error("tokens repeat")
		}
		for _, wrong := range []string{"", secret[:17], secret + "1"} {
			if _, ok := keys.Find(wrong); ok {
				t.Errorf("%q is taken for a key", wrong)
			}
		}
	}
}

func TestErrorsNameTheLineAndKeepTheSecret(t *testing.T) {
	for text, want := range map[string]string{
		"":                                 "holds no key",
		"\nshort":                          "keys:2: a line starts with a secret",
		"name=ci " + secret:                "a line starts with a secret",
		secret + " " + secret + "0":        "setting 1",
		secret + " name=a name=b":          "setting 2 is repeated",
		secret + " name=":                  "name takes",
		secret + " max_sandboxes=0":        "max_sandboxes takes",
		secret + "\n" + secret + " name=b": "keys:2: an earlier key",
		strings.Repeat("#", 1<<20+1):       "1MiB",
	} {
		if _, err := Parse("keys", []byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret) {
			t.Errorf("%.60q gave %v, want %q", text, err, want)
		}
	}
}
