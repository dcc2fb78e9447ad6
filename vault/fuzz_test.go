package vault

import (
	"encoding/base64"
	"errors"
	"testing"
)

// FuzzScreen shows that nothing around an identity hides it, however the text is cut.
func FuzzScreen(f *testing.F) {
	f.Add("a.eyJ", "signature", uint16(9))
	f.Add("header.eyJhIjoxfQ.", ".eyJ", uint16(30))
	f.Fuzz(func(t *testing.T, before, after string, cut uint16) {
		text := []byte(before + "." + base64.RawURLEncoding.EncodeToString([]byte(`{"nomad_allocation_id":"ours"}`)) + "." + after)
		screen, at := &Screen{allocID: "ours"}, min(int(cut), len(text))
		_, first := screen.Write(text[:at])
		_, second := screen.Write(text[at:])
		if err := errors.Join(first, second); !errors.Is(err, errHoldsIdentity) {
			t.Errorf("got %v", err)
		}
	})
}
