package keystore

import (
	"encoding/asn1"
	"fmt"
)

var (
	oidData            = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 7, 1}
	oidFriendlyName    = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 20}
	oidX509Certificate = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 22, 1}
	oidCertBag         = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 12, 10, 1, 3}
	// Java trusts only the certificates that have this attribute of Oracle's.
	oidTrustedKeyUsage = asn1.ObjectIdentifier{2, 16, 840, 1, 113894, 746875, 1, 1}
	oidAnyKeyUsage     = asn1.ObjectIdentifier{2, 5, 29, 37, 0}
)

// These are the structures of RFC 7292, section 4.
type (
	pfx struct {
		Version  int
		AuthSafe typedBytes
		MAC      asn1.RawValue `asn1:"optional"`
	}
	// typedBytes is the shape of both a plain ContentInfo and a CertBag.
	typedBytes struct {
		Type    asn1.ObjectIdentifier
		Content []byte `asn1:"explicit,tag:0"`
	}
	safeBag struct {
		Type       asn1.ObjectIdentifier
		Value      typedBytes  `asn1:"explicit,tag:0"`
		Attributes []attribute `asn1:"set"`
	}
	attribute struct {
		Type   asn1.ObjectIdentifier
		Values []any `asn1:"set"`
	}
)

// addToPKCS12 puts the certificate in a safe of its own, after the store's others.
func addToPKCS12(store []byte, alias string, certificate []byte) ([]byte, error) {
	var (
		file  pfx
		safes []asn1.RawValue
	)
	_, err := asn1.Unmarshal(store, &file)
	if err == nil {
		_, err = asn1.Unmarshal(file.AuthSafe.Content, &safes)
	}
	if err != nil {
		return nil, fmt.Errorf("the keystore is neither JKS nor PKCS #12: %w", err)
	}
	if file.MAC.FullBytes != nil {
		return nil, ErrProtected
	}

	bags, err := asn1.Marshal([]safeBag{{
		Type:  oidCertBag,
		Value: typedBytes{oidX509Certificate, certificate},
		Attributes: []attribute{
			{oidFriendlyName, []any{asn1.RawValue{Tag: asn1.TagBMPString, Bytes: bigEndianUTF16(alias)}}},
			{oidTrustedKeyUsage, []any{oidAnyKeyUsage}},
		},
	}})
	if err != nil {
		return nil, err
	}
	safe, err := asn1.Marshal(typedBytes{oidData, bags})
	if err != nil {
		return nil, err
	}
	file.AuthSafe.Content, err = asn1.Marshal(append(safes, asn1.RawValue{FullBytes: safe}))
	if err != nil {
		return nil, err
	}
	return asn1.Marshal(file)
}
