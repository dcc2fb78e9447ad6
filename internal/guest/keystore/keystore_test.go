package keystore

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

var passwordless = []string{"-J-Dkeystore.pkcs12.macAlgorithm=NONE", "-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func certificate(name string) []byte {
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}}
	return must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
}

func keytool(t *testing.T, input []byte, args ...string) string {
	t.Helper()
	cmd := exec.Command(testenv.NeedProgram(t, "keytool"), args...)
	cmd.Stdin = bytes.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

// javaStore has Java make a store that trusts root, under the alias "original".
func javaStore(t *testing.T, root []byte, kind, password string, flags ...string) []byte {
	path := filepath.Join(t.TempDir(), "cacerts")
	keytool(t, root, append(flags, "-importcert", "-noprompt", "-alias", "original", "-keystore", path, "-storetype", kind, "-storepass", password)...)
	return must(os.ReadFile(path))
}

func TestJavaReadsOldAndNewEntries(t *testing.T) {
	root, first, second := certificate("root"), certificate("first"), certificate("second")
	for _, kind := range []string{"JKS", "PKCS12"} {
		t.Run(kind, func(t *testing.T) {
			store := javaStore(t, root, kind, jksPassword, passwordless...)
			for _, c := range [][]byte{first, second, first, root} {
				store = must(Add(store, c))
			}
			path := filepath.Join(t.TempDir(), "cacerts")
			if err := os.WriteFile(path, store, 0o600); err != nil {
				t.Fatal(err)
			}
			list := keytool(t, nil, "-list", "-keystore", path, "-storepass", jksPassword)
			if strings.Count(list, "trustedCertEntry") != 3 || !strings.Contains(list, "original") {
				t.Errorf("want the original entry and two more:\n%s", list)
			}
			for _, c := range [][]byte{root, first, second} {
				if fingerprint := fmt.Sprintf("%X", sha256.Sum256(c)); !strings.Contains(strings.ReplaceAll(list, ":", ""), fingerprint) {
					t.Errorf("%s is missing from:\n%s", fingerprint, list)
				}
			}
		})
	}
}

func TestStoreWithItsOwnPasswordIsRefused(t *testing.T) {
	for _, kind := range []string{"JKS", "PKCS12"} {
		if _, err := Add(javaStore(t, certificate("root"), kind, "another"), certificate("new")); !errors.Is(err, ErrProtected) {
			t.Errorf("%s: got %v, want %v", kind, err, ErrProtected)
		}
	}
}

// FuzzAdd feeds Add what a hostile image may hold. What it accepts once, it must
// accept again.
func FuzzAdd(f *testing.F) {
	emptyJKS := []byte(jksMagic + jksVersion + "\x00\x00\x00\x00")
	f.Add(emptyJKS)
	f.Add(append(emptyJKS, jksDigest(emptyJKS)...))
	f.Add([]byte("\x30\x16\x02\x01\x03\x30\x11\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01\xa0\x04\x04\x02\x30\x00"))
	first, second := certificate("first"), certificate("second")
	f.Fuzz(func(t *testing.T, store []byte) {
		once, err := Add(store, first)
		if err != nil || bytes.Equal(once, store) {
			return
		}
		if twice, err := Add(once, second); err != nil || !bytes.Contains(twice, first) || !bytes.Contains(twice, second) {
			t.Errorf("a second certificate gave %x, %v", twice, err)
		}
	})
}

func TestRemoveUndoesAdd(t *testing.T) {
	empty := []byte(jksMagic + jksVersion + "\x00\x00\x00\x00")
	root, added := certificate("root"), certificate("added")
	store := must(Add(append(empty, jksDigest(empty)...), root))
	if got := Remove(must(Add(store, added)), added); !bytes.Equal(got, store) {
		t.Errorf("got %x, want %x", got, store)
	}
	if got := Remove(store, added); !bytes.Equal(got, store) {
		t.Error("a store without the certificate has changed")
	}
}
