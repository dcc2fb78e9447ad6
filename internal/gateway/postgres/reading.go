package postgres

import (
	"bytes"
	"hash/maphash"
	"slices"
)

// Where a string ends depends on standard_conforming_strings and client_encoding. The workload can
// change both between two messages, before the server has reported it. So a query is read in each
// way that the server might, and may pass only if the readings that are well formed agree.

// An encoding describes those of PostgreSQL's in which a character's second byte can look like ASCII.
type encoding struct {
	hasSecondByte func(first byte) bool
	// wideBackslash is a character that becomes a backslash in the server's encoding, if any does.
	wideBackslash string
}

func startsShiftJISPair(c byte) bool { return !isASCII(c) && (c < 0xa1 || c > 0xdf) }

var encodings = []encoding{
	{hasSecondByte: func(c byte) bool { return !isASCII(c) }}, // BIG5, GBK, GB18030 and UHC
	{hasSecondByte: startsShiftJISPair},
	{hasSecondByte: startsShiftJISPair, wideBackslash: "\x81\x5f"},
}

// minSecondByte is the least in any of them, apart from digits.
const minSecondByte = '@'

// disguise writes sql to buf, so that no second byte looks like ASCII. It reports whether any did.
func (e encoding) disguise(buf, sql []byte) (changed bool) {
	copy(buf, sql)
	for i := 0; i+1 < len(sql); i++ {
		if !e.hasSecondByte(sql[i]) || sql[i+1] < minSecondByte {
			continue
		}
		i++
		changed = changed || isASCII(sql[i])
		buf[i] = 0x80
		if string(sql[i-1:i+1]) == e.wideBackslash {
			buf[i-1], buf[i] = filler, '\\'
		}
	}
	return changed
}

// readings yields a scanner for each way to read sql, the usual one first. Each is valid until the next.
func readings(sql []byte) func(func(scanner) bool) {
	return func(yield func(scanner) bool) {
		both := func(sql []byte) bool {
			return yield(scanner{sql, false}) && (bytes.IndexByte(sql, '\\') < 0 || yield(scanner{sql, true}))
		}
		if !both(sql) || len(sql) == 0 || isASCII(slices.Max(sql)) {
			return
		}
		buf := make([]byte, len(sql))
		for _, e := range encodings {
			if e.disguise(buf, sql) && !both(buf) {
				return
			}
		}
	}
}

// outline returns a digest of where the strings, comments and quoted names are, and the last token's kind.
func (s scanner) outline(seed maphash.Seed) (digest uint64, last kind) {
	var h maphash.Hash
	h.SetSeed(seed)
	for t := range s.tokens {
		if t.kind == text || t.kind == comment || t.kind == quotedName {
			maphash.WriteComparable(&h, t)
		}
		last = t.kind
	}
	return h.Sum64(), last
}

// read returns a query that agrees with the server on where its values are, or else why there is none.
func read(sql []byte) (query, *refusal) {
	var (
		seed     = maphash.MakeSeed()
		digests  []uint64
		position int // of the first reading that is well formed
	)
	for s := range readings(sql) {
		switch digest, last := s.outline(seed); {
		case last == unreadable:
			return query{}, ambiguousQuery
		case last != malformed:
			digests = append(digests, digest)
		case digests == nil:
			position++
		}
	}
	switch len(slices.Compact(digests)) {
	case 0:
		return query{}, malformedQuery
	case 1:
		return query{sql, position}, nil
	}
	return query{}, ambiguousQuery
}

// A query is SQL that is well formed.
type query struct {
	sql     []byte
	reading int // its position among the readings
}

func (q query) tokens(yield func(token) bool) {
	position := 0
	for s := range readings(q.sql) {
		if position == q.reading {
			s.tokens(yield)
			return
		}
		position++
	}
}
