package jobspec

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"

	"github.com/agext/levenshtein"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A Position is a point in a file. Lines and columns count from 1.
type Position struct {
	File   string `json:"file"`
	Line   int    `json:"line"`
	Column int    `json:"column"`
	// Excerpt is the part of the line around the point.
	Excerpt string `json:"excerpt"`
}

// Annotate returns a message about the position, and below it the excerpt. It is
// safe to print.
func (p Position) Annotate(message string) string {
	return fmt.Sprintf("%s:%d:%d: %s\n%5d | %s",
		printable.String(p.File), p.Line, p.Column, printable.String(message), p.Line, printable.String(p.Excerpt))
}

// An Error is one mistake that keeps a file from being read.
type Error struct {
	Position
	Message string
}

// Errors are all the mistakes found in a file.
type Errors []Error

func (e Errors) Error() string {
	lines := make([]string, len(e))
	for i, err := range e {
		lines[i] = err.Annotate(err.Message)
	}
	return strings.Join(lines, "\n")
}

func (s *source) errorAt(offset int, format string, args ...any) Errors {
	return Errors{{s.position(offset), fmt.Sprintf(format, args...)}}
}

func (s *source) position(offset int) Position {
	const margin = 60 // characters of excerpt on each side
	offset = max(0, min(offset, len(s.text)-1))
	head := s.text[:offset]
	tail, _, _ := bytes.Cut(s.text[offset:], []byte("\n"))
	before, after := bytes.Runes(head[bytes.LastIndexByte(head, '\n')+1:]), bytes.Runes(tail)
	excerpt := string(before[max(0, len(before)-margin):]) + string(after[:min(len(after), margin)])
	return Position{s.name, 1 + bytes.Count(head, []byte("\n")), 1 + len(before), strings.ReplaceAll(excerpt, "\t", " ")}
}

// offsets say where a value starts in its file, and where each of its parts does.
type offsets struct {
	offset int
	fields map[string]*offsets
	items  []*offsets
}

func (p *offsets) set(name string, field *offsets) {
	if p.fields == nil {
		p.fields = map[string]*offsets{}
	}
	p.fields[name] = field
}

// add records one more block of a kind that may repeat.
func (p *offsets) add(name string, block *offsets) {
	if p.fields[name] == nil {
		p.set(name, &offsets{offset: block.offset})
	}
	p.fields[name].items = append(p.fields[name].items, block)
}

// find follows a path as far as it leads. In a task's config a block and a list
// of one block mean the same, so either is taken for the other.
func (p *offsets) find(path []string) int {
	for _, step := range path {
		index, err := strconv.ParseUint(step, 10, 31)
		if err != nil && len(p.items) > 0 {
			p = p.items[0]
		}
		switch {
		case p.fields[step] != nil:
			p = p.fields[step]
		case err == nil && int(index) < len(p.items):
			p = p.items[index]
		case err != nil:
			return p.offset
		}
	}
	return p.offset
}

// unknownSetting says that a name is not among the known ones, and which may have been meant.
func unknownSetting(name string, known []string) string {
	name = fmt.Sprintf("%.100s", name)
	best, least := "", 3
	for _, candidate := range known {
		if distance := levenshtein.Distance(strings.ToLower(name), candidate, nil); distance < least {
			best, least = candidate, distance
		}
	}
	switch {
	case best != "":
		return fmt.Sprintf("%q is not expected here. Did you mean %q?", name, best)
	case len(known) == 0:
		return fmt.Sprintf("%q is not expected here", name)
	}
	return fmt.Sprintf("%q is not expected here: choose from %s", name, strings.Join(known, ", "))
}
