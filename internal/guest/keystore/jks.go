package keystore

import (
	"bytes"
	"crypto/sha1" //nolint:gosec // the format's choice
	"encoding/binary"
	"errors"
	"slices"
	"time"
)

// A JKS file is a magic number, a version, a count, that many entries and a digest.
const (
	jksMagic       = "\xfe\xed\xfe\xed"
	jksVersion     = "\x00\x00\x00\x02"
	jksCountOffset = len(jksMagic + jksVersion)
	jksHeaderSize  = jksCountOffset + 4

	jksTrustedCertificate = 2
	// jksPassword is that of every distribution's cacerts.
	jksPassword = "changeit"
)

func addToJKS(store []byte, alias string, certificate []byte) ([]byte, error) {
	end := len(store) - sha1.Size
	if end < jksHeaderSize || !bytes.HasPrefix(store, []byte(jksMagic+jksVersion)) {
		return nil, errors.New("the keystore is not a whole JKS file of version 2")
	}
	if !bytes.Equal(jksDigest(store[:end]), store[end:]) {
		return nil, ErrProtected
	}
	order, b := binary.BigEndian, slices.Clone(store[:end])
	order.PutUint32(b[jksCountOffset:], order.Uint32(b[jksCountOffset:])+1)

	b = order.AppendUint32(b, jksTrustedCertificate)
	b = appendJavaString(b, alias)
	b = order.AppendUint64(b, uint64(time.Now().UnixMilli()))
	b = appendJavaString(b, "X.509")
	b = append(order.AppendUint32(b, uint32(len(certificate))), certificate...)
	return append(b, jksDigest(b)...), nil
}

func appendJavaString(b []byte, ascii string) []byte {
	return append(binary.BigEndian.AppendUint16(b, uint16(len(ascii))), ascii...)
}

func jksDigest(content []byte) []byte {
	const salt = "Mighty Aphrodite"                                                    // fixed by the format
	sum := sha1.Sum(slices.Concat(bigEndianUTF16(jksPassword), []byte(salt), content)) //nolint:gosec // as above
	return sum[:]
}

// Remove returns a JKS store with Java's default password without a trusted DER certificate,
// whatever its alias. It returns any other file as it is.
func Remove(store, certificate []byte) []byte {
	end, order := len(store)-sha1.Size, binary.BigEndian
	if end < jksHeaderSize || !bytes.HasPrefix(store, []byte(jksMagic+jksVersion)) || !bytes.Equal(jksDigest(store[:end]), store[end:]) {
		return store
	}
	// An entry is its kind, an alias and a time, and then this.
	tail := append(order.AppendUint32(appendJavaString(nil, "X.509"), uint32(len(certificate))), certificate...)
	before, after, found := bytes.Cut(store[:end], tail)
	const kindSize, lengthSize, timeSize = 4, 2, 8
	last := len(before) - timeSize - lengthSize - kindSize // where an entry with no alias would start
	for start := last; found && start >= jksHeaderSize; start-- {
		if order.Uint32(before[start:]) == jksTrustedCertificate && int(order.Uint16(before[start+kindSize:])) == last-start {
			b := slices.Concat(before[:start], after)
			order.PutUint32(b[jksCountOffset:], order.Uint32(b[jksCountOffset:])-1)
			return append(b, jksDigest(b)...)
		}
	}
	return store
}
