// Package mask overwrites secrets with asterisks, in the encodings that servers ordinarily
// apply: backslash escapes, URL escapes, HTML entities, base64 and hexadecimal, mixed or one
// inside another. Lengths do not change, so Content-Length and any framing stay true.
//
// It decodes whatever in the data could be an encoding, and searches the result in turn.
package mask

import (
	"bytes"
	"slices"
	"strings"
	"sync"
)

// maxLayers is how many encodings are undone, one inside another.
const maxLayers = 4

// Secrets is a set of secrets to mask. It never changes, and its zero value is empty.
type Secrets struct {
	forms             [][]byte
	shortest, longest int
}

// New returns the set of the given secrets, which must not be empty strings.
func New(secrets ...string) Secrets {
	var s Secrets
	for _, secret := range secrets {
		s.add([]byte(secret))
		s.add([]byte(strings.ReplaceAll(secret, " ", "+"))) // as in a query
	}
	return s
}

// add adds a secret, and what becomes of it if it has something that looks like an escape.
func (s *Secrets) add(form []byte) {
	if slices.ContainsFunc(s.forms, func(known []byte) bool { return bytes.Equal(known, form) }) {
		return
	}
	if s.forms == nil || len(form) < s.shortest {
		s.shortest = len(form)
	}
	s.forms, s.longest = append(s.forms, form), max(s.longest, len(form))
	var text unescaped
	if text.decode(form, false) {
		s.add(text.data)
	}
}

// Mask overwrites the secrets in data, and reports whether there were any.
func (s Secrets) Mask(data []byte) bool {
	found := s.find(data, false)
	found.overwrite(data)
	return len(found.spans) > 0
}

// MaskString is [Secrets.Mask] for a string.
func (s Secrets) MaskString(text string) (masked string, found bool) {
	if len(text) < s.shortest { // no encoding is shorter than what it encodes
		return text, false
	}
	data := []byte(text)
	if !s.Mask(data) {
		return text, false
	}
	return string(data), true
}

// A span is a range of bytes.
type span struct{ start, end int }

// findings are the result of a search.
type findings struct {
	spans []span
	// pending is where a secret may begin that the end of the data cuts short.
	pending int
}

func (f findings) overwrite(data []byte) {
	for _, s := range f.spans {
		for i := s.start; i < s.end; i++ {
			if !isLineBreak(data[i]) {
				data[i] = '*'
			}
		}
	}
}

// merge adds what was found in size decoded bytes. Source says where such a byte came from.
func (f *findings) merge(inner findings, size int, source func(int) span) {
	for _, s := range inner.spans {
		f.spans = append(f.spans, span{source(s.start).start, source(s.end - 1).end})
	}
	if inner.pending < size {
		f.pending = min(f.pending, source(inner.pending).start)
	}
}

// A search has the buffers for decoding each layer.
type search struct {
	Secrets
	layers [maxLayers]struct {
		text unescaped
		run  decodedRun
	}
}

var searches = sync.Pool{New: func() any { return new(search) }}

// find searches data, which more may follow if it is open.
func (s Secrets) find(data []byte, open bool) findings {
	if s.forms == nil {
		return findings{pending: len(data)}
	}
	search := searches.Get().(*search)
	defer searches.Put(search)
	search.Secrets = s
	return search.layer(data, 0, open, 1)
}

// minDecodedPrefix is how many bytes of a secret must end a run of digits for that to be
// pending. Any word is such a run, and with one byte ordinary text would often be held up.
const minDecodedPrefix = 2

// layer searches data that has been decoded depth times. A prefix of a secret is pending only
// if it has minPrefix bytes.
func (s *search) layer(data []byte, depth int, open bool, minPrefix int) findings {
	found := findings{pending: len(data)}
	for _, form := range s.forms {
		found.spans = appendOccurrences(found.spans, data, form)
		if open {
			found.pending = min(found.pending, prefixAtEnd(data, form, minPrefix))
		}
	}
	if depth == maxLayers {
		return found
	}

	text, run := &s.layers[depth].text, &s.layers[depth].run
	if text.decode(data, open) {
		found.merge(s.layer(text.data, depth+1, open, minPrefix), len(text.data), text.source)
		// Half of an escape before asterisks would not be valid JSON.
		if depth == 0 && text.end < len(data) && data[text.end] == '\\' {
			found.pending = min(found.pending, text.end)
		}
	}
	for _, r := range radixes {
		for where := range r.runs(data, s.shortest, open) {
			run.load(r, data, where)
			for skip := range min(r.group, len(run.digits)) {
				run.decode(skip)
				found.merge(s.layer(run.data, depth+1, open && run.mayGoOn(), minDecodedPrefix), len(run.data), run.source)
			}
		}
	}
	return found
}

func appendOccurrences(spans []span, data, form []byte) []span {
	for at := 0; ; at++ {
		i := bytes.Index(data[at:], form)
		if i < 0 {
			return spans
		}
		at += i
		spans = append(spans, span{at, at + len(form)})
	}
}

// prefixAtEnd returns where the longest proper prefix of form begins that ends data and has
// at least minimum bytes. If there is none, it returns the length of data.
func prefixAtEnd(data, form []byte, minimum int) int {
	for at := max(0, len(data)-len(form)+1); at <= len(data)-minimum; at++ {
		if data[at] == form[0] && bytes.HasPrefix(form, data[at:]) {
			return at
		}
	}
	return len(data)
}
