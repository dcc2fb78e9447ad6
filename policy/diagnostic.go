package policy

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
)

// A sourceError is a problem at one place in a file. It finds its line only
// when printed, since a bad file can have far more problems than are shown.
type sourceError struct {
	source *source
	offset int
	text   string
}

func (s *source) errorAt(offset int, text string) error {
	return sourceError{s, min(offset, len(s.text)-1), text}
}

func (e sourceError) Error() string {
	const margin = 60 // characters of excerpt on each side
	head, tail := e.source.text[:e.offset], e.source.text[e.offset:]
	line := 1 + bytes.Count(head, []byte("\n"))
	head = head[bytes.LastIndexByte(head, '\n')+1:]
	tail, _, _ = bytes.Cut(tail, []byte("\n"))

	before, after := []rune(string(head)), []rune(string(tail))
	excerpt := string(before[max(0, len(before)-margin):]) + string(after[:min(len(after), margin)])
	return fmt.Sprintf("%s:%d:%d: %s\n%5d | %s", e.source.name, line, utf8.RuneCount(head)+1, printable(e.text), line, printable(excerpt))
}

// printable keeps a file's contents from acting on a terminal.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\t' || r == '\n':
			return ' '
		case !unicode.IsPrint(r):
			return utf8.RuneError
		}
		return r
	}, s)
}

// diagnose turns HCL's own diagnostics into an error, in the order of the file.
func (s *source) diagnose(diags hcl.Diagnostics) error {
	offset := func(d *hcl.Diagnostic) int {
		if d.Subject == nil {
			return 0
		}
		return d.Subject.Start.Byte
	}
	slices.SortStableFunc(diags, func(a, b *hcl.Diagnostic) int { return offset(a) - offset(b) })
	// One mistake often brings a second complaint about the same place.
	diags = slices.CompactFunc(diags, func(a, b *hcl.Diagnostic) bool {
		return a.Subject != nil && b.Subject != nil && *a.Subject == *b.Subject && a.Summary != b.Summary
	})
	var errs []error
	for _, d := range diags {
		errs = append(errs, s.errorAt(offset(d), d.Summary+": "+d.Detail))
	}
	return join(errs)
}

// explain turns a report about this file into an error.
func (s *source) explain(r report) error {
	var errs []error
	for _, p := range *r.problems {
		errs = append(errs, s.errorAt(s.locate(p.Path), p.String()))
	}
	return join(errs)
}

// locate follows a path as far as the file has it, and returns the offset.
func (s *source) locate(path []Step) int {
	body, offset := s.body, 0
	for _, step := range path {
		if attr, ok := body.Attributes[step.Name]; ok {
			if tuple, ok := attr.Expr.(*hclsyntax.TupleConsExpr); ok && step.Index >= 0 && step.Index < len(tuple.Exprs) {
				return tuple.Exprs[step.Index].Range().Start.Byte
			}
			return attr.Expr.Range().Start.Byte
		}
		block := nthBlock(body, step.Name, max(step.Index, 0))
		if block == nil {
			break
		}
		body, offset = block.Body, block.TypeRange.Start.Byte
	}
	return offset
}

func nthBlock(body *hclsyntax.Body, kind string, n int) *hclsyntax.Block {
	for _, block := range body.Blocks {
		if block.Type == kind {
			if n == 0 {
				return block
			}
			n--
		}
	}
	return nil
}
