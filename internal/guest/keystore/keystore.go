// Package keystore adds trusted certificates to Java's keystores.
//
// It appends, and leaves each entry that is there byte for byte as it was. The
// libraries for these formats rewrite the whole store, losing aliases on the way,
// and would link X.509 and ciphers into the guest agent.
package keystore

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"unicode/utf16"
)

// ErrProtected is returned for a store that cannot be changed without its password.
var ErrProtected = errors.New("the keystore has a password of its own")

// Add returns store with a DER certificate among its trusted ones. The store is
// either JKS with Java's default password, or PKCS #12 with none.
func Add(store, certificate []byte) ([]byte, error) {
	if bytes.Contains(store, certificate) {
		return store, nil
	}
	// An alias that is already in use would hide the earlier entry.
	sum := sha256.Sum256(certificate)
	alias := fmt.Sprintf("paddock-%x", sum[:8])
	if bytes.HasPrefix(store, []byte(jksMagic)) {
		return addToJKS(store, alias, certificate)
	}
	return addToPKCS12(store, alias, certificate)
}

// bigEndianUTF16 encodes text as both formats do.
func bigEndianUTF16(text string) (encoded []byte) {
	for _, unit := range utf16.Encode([]rune(text)) {
		encoded = append(encoded, byte(unit>>8), byte(unit))
	}
	return encoded
}
