package vault

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
)

func TestScreen(t *testing.T) {
	const token = "hvs.0123456789abcdefghij"
	id, jwt := writeIdentity(t, anySigner, "agents")
	must(t, os.WriteFile(filepath.Join(filepath.Dir(id.File), "vault_token"), []byte(token+"\n"), 0o600))
	_, sibling := writeIdentity(t, anySigner, "renewed, or another of the allocation's")
	padding := strings.Repeat("x.eyJ", 100)

	for text, want := range map[string]error{
		padding + token:              errHoldsToken,
		padding + jwt + padding:      errHoldsIdentity,
		sibling:                      errHoldsIdentity,
		padding + token[1:]:          nil,
		"eyJhIjoxfQ.eyJiIjoyfQ.c2ln": nil, // somebody else's JWT
	} {
		if _, err := io.Copy(id.Screen(), iotest.OneByteReader(strings.NewReader(text))); !errors.Is(err, want) {
			t.Errorf("%.20q...: got %v, want %v", text, err, want)
		}
	}
	if _, err := io.WriteString((*Identity)(nil).Screen(), jwt+token); err != nil {
		t.Errorf("with no identity: %v", err)
	}
}
