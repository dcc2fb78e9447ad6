package postgres

import (
	"bytes"
	"slices"
	"strings"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// A statement is one of a query's, without its values and comments.
type statement struct {
	text      []byte // at most proto.MaxStatement bytes
	truncated bool
	// opening has its first words, in lower case.
	opening []string

	last     token
	spaced   bool // white space or a comment follows last
	sets     bool // it has the SET of a setting
	settings bool // the rest is the value of a SET, which needs no quotes
}

// openingWords is enough for CREATE OR REPLACE FUNCTION.
const openingWords = 4

// statements yields those that are not empty.
func (q query) statements(yield func(*statement) bool) {
	s := new(statement)
	for t := range q.tokens {
		if t.kind != symbol || q.sql[t.start] != ';' {
			s.add(t, q.sql[t.start:t.end])
		} else if s.text != nil {
			if !yield(s) {
				return
			}
			s = new(statement)
		}
	}
	if s.text != nil {
		yield(s)
	}
}

func (s *statement) add(t token, source []byte) {
	if t.kind == blank || t.kind == comment {
		s.spaced = s.text != nil
		return
	}
	is := func(keyword string) bool { return bytes.EqualFold(source, []byte(keyword)) }
	if t.kind == word && len(s.opening) < openingWords {
		s.opening = append(s.opening, strings.ToLower(string(source[:min(len(source), 16)])))
	}
	if s.spaced {
		s.write([]byte(" "))
	}
	switch {
	case t.kind == number && s.last.kind == number && !s.spaced:
	case t.kind == text, t.kind == number, is("true"), is("false"), s.settings && t.kind != symbol:
		s.write([]byte("?"))
	default:
		s.write(source)
	}
	s.settings = s.settings || s.sets && (is("=") || is("to"))
	s.sets = s.sets || is("set") && slices.ContainsFunc(settingChanges, s.opensWith)
	s.last, s.spaced = t, false
}

func (s *statement) write(b []byte) {
	room := proto.MaxStatement - len(s.text)
	s.text = append(s.text, b[:min(len(b), room)]...)
	s.truncated = s.truncated || len(b) > room
}

func (s *statement) opensWith(words []string) bool {
	return len(s.opening) >= len(words) && slices.Equal(s.opening[:len(words)], words)
}

// settingChanges open the statements that may give a setting its value.
var settingChanges = [][]string{{"set"}, {"alter", "role"}, {"alter", "user"}, {"alter", "database"}, {"alter", "system"}}

// roleChanges open the statements by which any user can change its own password and settings:
// those that say so, and those that bring code which could run them.
var roleChanges = [][]string{
	{"alter", "role"}, {"alter", "user"}, {"alter", "group"},
	{"do"},
	{"create", "function"}, {"create", "or", "replace", "function"},
	{"create", "procedure"}, {"create", "or", "replace", "procedure"},
}

func (q query) mayAlterRole() bool {
	for s := range q.statements {
		if slices.ContainsFunc(roleChanges, s.opensWith) {
			return true
		}
	}
	return false
}
