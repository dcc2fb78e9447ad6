package policy

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/gohcl"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	maxFileSize = plan.MiB
	maxNesting  = 16
)

// A source is a parsed HCL file, kept so that problems can point into it.
type source struct {
	name string
	text []byte
	body *hclsyntax.Body
	// schemaErrors are the settings that are unknown, missing or of the wrong type.
	schemaErrors hcl.Diagnostics
}

// decode parses a file into v, a pointer to a struct with hcl tags. It fails only
// if the file cannot be parsed. What does not fit v is left for [source.errors], so that
// it is reported together with the bad values.
func decode(name string, raw []byte, v any) (*source, error) {
	if plan.Size(len(raw)) > maxFileSize {
		return nil, fmt.Errorf("%s: the file is larger than the limit of %s", name, maxFileSize)
	}
	s := &source{name: name, text: normalize(raw)}
	if err := s.checkEncoding(); err != nil {
		return nil, err
	}
	if err := s.checkTokens(); err != nil {
		return nil, err
	}
	file, diags := hclsyntax.ParseConfig(s.text, name, hcl.InitialPos)
	if diags.HasErrors() {
		return nil, s.diagnose(diags)
	}
	s.body = file.Body.(*hclsyntax.Body)
	s.schemaErrors = gohcl.DecodeBody(s.body, nil, v)
	return s, nil
}

// normalize undoes what editors add: a byte order mark, UTF-16 and carriage returns.
func normalize(raw []byte) []byte {
	text := bytes.ReplaceAll(bom.Decode(raw), []byte("\r\n"), []byte("\n"))
	return append(bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), '\n')
}

func (s *source) checkEncoding() error {
	for offset := 0; offset < len(s.text); {
		r, n := utf8.DecodeRune(s.text[offset:])
		if r == 0 || r == utf8.RuneError && n == 1 {
			return s.errorAt(offset, "this is not UTF-8 text: save the file as UTF-8")
		}
		offset += n
	}
	return nil
}

// checkTokens admits only literal values, nested to a bounded depth. HCL's
// parser recurses, and a short expression can take any time to evaluate.
func (s *source) checkTokens() error {
	tokens, _ := hclsyntax.LexConfig(s.text, s.name, hcl.InitialPos) // the parser reports these
	depth := 0
	var previous hclsyntax.TokenType
	for _, t := range tokens {
		literal := true
		switch t.Type {
		case hclsyntax.TokenNewline, hclsyntax.TokenComment:
			continue
		case hclsyntax.TokenOBrace, hclsyntax.TokenOBrack:
			depth++
			if depth > maxNesting {
				return s.errorAt(t.Range.Start.Byte, fmt.Sprintf("nested deeper than the limit of %d", maxNesting))
			}
		case hclsyntax.TokenCBrace, hclsyntax.TokenCBrack:
			depth = max(depth-1, 0)
		case hclsyntax.TokenTemplateInterp, hclsyntax.TokenTemplateControl:
			return s.errorAt(t.Range.Start.Byte, fmt.Sprintf("this file has no variables: write %c%s for a literal %[2]s", t.Bytes[0], t.Bytes[:2]))
		case hclsyntax.TokenIdent:
			literal = string(t.Bytes) != "for"
		case hclsyntax.TokenNumberLit:
			literal = len(t.Bytes) <= 20 && !bytes.ContainsAny(t.Bytes, "eE")
		case hclsyntax.TokenMinus:
			literal = previous == hclsyntax.TokenEqual
		case hclsyntax.TokenOParen, hclsyntax.TokenQuestion, hclsyntax.TokenBang, hclsyntax.TokenDot,
			hclsyntax.TokenPlus, hclsyntax.TokenStar, hclsyntax.TokenSlash, hclsyntax.TokenPercent,
			hclsyntax.TokenAnd, hclsyntax.TokenOr, hclsyntax.TokenEqualOp, hclsyntax.TokenNotEqual,
			hclsyntax.TokenLessThan, hclsyntax.TokenLessThanEq, hclsyntax.TokenGreaterThan, hclsyntax.TokenGreaterThanEq:
			literal = false
		}
		if !literal {
			return s.errorAt(t.Range.Start.Byte, `a value is text in straight double quotes ("), a plain number, true, false or a list: there are no expressions`)
		}
		previous = t.Type
	}
	return nil
}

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
	return fmt.Sprintf("%s:%d:%d: %s\n%5d | %s", e.source.name, line, utf8.RuneCount(head)+1, message.Printable(e.text), line, message.Printable(excerpt))
}

// Summary says where the first problem of an error from [Load] is, and repeats
// nothing that the policy's files say.
func Summary(err error) string {
	if e, ok := errors.AsType[sourceError](err); ok {
		return fmt.Sprintf("see line %d of %s", 1+bytes.Count(e.source.text[:e.offset], []byte("\n")), e.source.name)
	}
	return err.Error() // a file could not be read
}

// diagnose turns diagnostics into an error, in the order of the file.
func (s *source) diagnose(diags hcl.Diagnostics) error {
	offset := func(d *hcl.Diagnostic) int {
		if d.Subject == nil {
			return 0
		}
		return d.Subject.Start.Byte
	}
	slices.SortStableFunc(diags, func(a, b *hcl.Diagnostic) int { return offset(a) - offset(b) })
	// One mistake often brings a second complaint of HCL's about the same place.
	diags = slices.CompactFunc(diags, func(a, b *hcl.Diagnostic) bool {
		return a.Severity == hcl.DiagError && a.Subject != nil && b.Subject != nil && *a.Subject == *b.Subject && a.Summary != b.Summary
	})
	var errs []error
	for _, d := range diags {
		errs = append(errs, s.errorAt(offset(d), d.Summary+": "+d.Detail))
	}
	return message.Join(errs)
}

// errors returns all that is wrong with the file: its schema errors, and the problems in r.
func (s *source) errors(r location) error {
	diags := slices.Clone(s.schemaErrors)
	for _, p := range *r.problems {
		// A schema error leaves its setting empty, so a second problem there would mislead.
		place := s.locate(p.Path)
		samePlace := func(d *hcl.Diagnostic) bool { return d.Subject != nil && place.ContainsOffset(d.Subject.Start.Byte) }
		if len(s.schemaErrors) > message.MaxProblems || !slices.ContainsFunc(s.schemaErrors, samePlace) {
			diags = append(diags, &hcl.Diagnostic{Summary: p.Field(), Detail: p.Message, Subject: &place})
		}
	}
	return s.diagnose(diags)
}

// locate follows a path as far as the file has it.
func (s *source) locate(path []Step) hcl.Range {
	body, place := s.body, s.body.Range()
	for _, step := range path {
		if attr, ok := body.Attributes[step.Name]; ok {
			if tuple, ok := attr.Expr.(*hclsyntax.TupleConsExpr); ok && step.Index >= 0 && step.Index < len(tuple.Exprs) {
				return tuple.Exprs[step.Index].Range()
			}
			return attr.Expr.Range()
		}
		block := nthBlock(body, step.Name, max(step.Index, 0))
		if block == nil {
			break
		}
		body, place = block.Body, block.Range()
	}
	return place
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
