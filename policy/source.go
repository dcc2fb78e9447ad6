package policy

import (
	"bytes"
	"fmt"
	"unicode/utf8"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/gohcl"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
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
