package postgres

import (
	"bytes"
	"slices"
	"unicode"
)

// A kind is a class of SQL's tokens.
type kind int

const (
	blank      kind = iota // white space
	comment                // of either form
	word                   // a keyword, a name or a parameter such as $1
	quotedName             // in double quotes
	number                 // or a part of one
	text                   // a string in any kind of quotes
	symbol                 // one character of an operator or of punctuation

	// PostgreSQL would refuse a query that has a malformed token, before it ran any of it.
	malformed
	// It might accept an unreadable one, and there is no telling where that ends.
	unreadable
)

// A token is sql[start:end].
type token struct {
	kind       kind
	start, end int
}

// filler is a byte that no query has. It makes one character of itself and the byte that follows.
const filler = 0

// A scanner divides SQL into tokens as PostgreSQL's does (src/backend/parser/scan.l).
type scanner struct {
	sql []byte
	// backslashes says that they escape in plain strings: standard_conforming_strings is off.
	backslashes bool
}

// tokens yields every token. One that is malformed or unreadable is the last.
func (s scanner) tokens(yield func(token) bool) {
	var last token
	for last.end < len(s.sql) && last.kind < malformed {
		kind, end := s.next(last.end)
		if kind == word && last.kind == number { // as in 0x1F and 1_000
			kind = number
		}
		last = token{kind, last.end, end}
		if !yield(last) {
			return
		}
	}
}

// at returns the byte at i, or zero past the end.
func (s scanner) at(i int) byte {
	if i >= len(s.sql) {
		return 0
	}
	return s.sql[i]
}

// skip returns where the run of bytes that match, from i on, ends.
func (s scanner) skip(i int, match func(byte) bool) int {
	for i < len(s.sql) && match(s.sql[i]) {
		i++
	}
	return i
}

func isDigit(c byte) bool     { return '0' <= c && c <= '9' }
func isLetter(c byte) bool    { return 'a' <= c|0x20 && c|0x20 <= 'z' || c == '_' || !isASCII(c) }
func isASCII(c byte) bool     { return c <= unicode.MaxASCII }
func isInTag(c byte) bool     { return isLetter(c) || isDigit(c) }
func isInWord(c byte) bool    { return isInTag(c) || c == '$' }
func isBlank(c byte) bool     { return c == ' ' || '\t' <= c && c <= '\r' }
func isLineBreak(c byte) bool { return c == '\n' || c == '\r' }
func isInLine(c byte) bool    { return !isLineBreak(c) }

// next returns the kind and the end of the token that starts at i.
func (s scanner) next(i int) (kind, int) {
	c, second := s.at(i), s.at(i+1)
	switch lower := c | 0x20; {
	case isBlank(c):
		return blank, s.skip(i, isBlank)
	case c == '-' && second == '-':
		return comment, s.skip(i, isInLine)
	case c == '/' && second == '*':
		return s.blockComment(i + 2)
	case c == '"':
		return s.quotedName(i + 1)
	case c == '\'':
		return s.quoted(i+1, s.backslashes)
	case lower == 'n' && second == '\'':
		return s.quoted(i+2, s.backslashes)
	case lower == 'e' && second == '\'':
		return s.quoted(i+2, true)
	case (lower == 'b' || lower == 'x') && second == '\'':
		return s.quoted(i+2, false)
	case lower == 'u' && second == '&' && s.at(i+2) == '\'':
		return s.quoted(i+3, false)
	case c == '$' && isDigit(second):
		return word, s.skip(i+1, isDigit)
	case c == '$':
		return s.dollarQuoted(i)
	case isDigit(c), c == '.' && isDigit(second):
		return number, s.numberEnd(i)
	case isLetter(c):
		return word, s.skip(i, isInWord)
	case c == '\\':
		return malformed, len(s.sql)
	}
	return symbol, i + 1
}

func (s scanner) blockComment(i int) (kind, int) {
	for depth := 1; i < len(s.sql); i++ {
		switch c, second := s.at(i), s.at(i+1); {
		case c == '/' && second == '*':
			depth++
			i++
		case c == '*' && second == '/':
			depth--
			i++
		}
		if depth == 0 {
			return comment, i + 1
		}
	}
	return malformed, len(s.sql)
}

// quotedName ends at the next quote. So a name with a doubled one is two tokens, which does no harm.
func (s scanner) quotedName(i int) (kind, int) {
	n := bytes.IndexByte(s.sql[i:], '"')
	if n < 0 {
		return malformed, len(s.sql)
	}
	return quotedName, i + n + 1
}

// quoted reads the rest of a string in single quotes, and of those that continue it.
func (s scanner) quoted(i int, backslashes bool) (kind, int) {
	for i < len(s.sql) {
		switch c := s.sql[i]; {
		case c == '\\' && backslashes && s.at(i+1) == filler:
			i += 3
		case c == '\\' && backslashes, c == '\'' && s.at(i+1) == '\'':
			i += 2
		case c == '\'':
			next, continues := s.continuation(i + 1)
			if !continues {
				return text, i + 1
			}
			i = next
		default:
			i++
		}
	}
	return malformed, len(s.sql)
}

// continuation finds where a string goes on. It does if another follows on a later line, with
// only white space and -- comments between. That one takes its escapes from the first.
func (s scanner) continuation(i int) (next int, continues bool) {
	for laterLine := false; ; {
		switch c := s.at(i); {
		case isBlank(c):
			laterLine = laterLine || isLineBreak(c)
			i++
		case c == '-' && s.at(i+1) == '-':
			i = s.skip(i, isInLine)
		default:
			return i + 1, laterLine && c == '\''
		}
	}
}

func (s scanner) dollarQuoted(i int) (kind, int) {
	body := s.skip(i+1, isInTag) + 1
	if s.at(body-1) != '$' {
		return symbol, i + 1
	}
	tag := s.sql[i:body]
	if slices.Max(tag) > unicode.MaxASCII { // an encoding may have two spellings for it
		return unreadable, len(s.sql)
	}
	n := bytes.Index(s.sql[body:], tag)
	if n < 0 {
		return malformed, len(s.sql)
	}
	return text, body + n + len(tag)
}

func (s scanner) numberEnd(i int) int {
	i = s.skip(i, isDigit)
	if s.at(i) == '.' {
		i = s.skip(i+1, isDigit)
	}
	exponent := i + 1
	if s.at(exponent) == '+' || s.at(exponent) == '-' {
		exponent++
	}
	if s.at(i)|0x20 == 'e' && isDigit(s.at(exponent)) {
		return s.skip(exponent, isDigit)
	}
	return i
}
