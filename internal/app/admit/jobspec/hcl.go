package jobspec

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/nomad/api"
	"github.com/zclconf/go-cty/cty"
)

const maxErrors = 50

// A decoder is one reading of an HCL job. It carries on after a mistake, so as to
// find the rest.
type decoder struct {
	source *source
	errs   Errors
	// global holds var, local and the functions.
	global *hcl.EvalContext
	// budget is the work that expressions may still do.
	budget int
}

func parseHCL(s *source, vars Variables) (*File, error) {
	body, errs := s.syntax()
	if errs != nil {
		return nil, errs
	}
	d := &decoder{source: s, budget: maxWork, global: &hcl.EvalContext{
		Variables: map[string]cty.Value{"var": cty.EmptyObjectVal, "local": cty.EmptyObjectVal},
		Functions: functions(filepath.Dir(s.name)),
	}}
	blocks := map[string][]*hclsyntax.Block{}
	for _, attr := range attributes(body) {
		d.fail(attr.NameRange, "%q is outside any block: settings go inside job", attr.Name)
	}
	for _, block := range body.Blocks {
		if kinds := []string{"job", "variable", "variables", "locals"}; !slices.Contains(kinds, block.Type) {
			d.unknown(block.TypeRange, block.Type, kinds)
		}
		blocks[block.Type] = append(blocks[block.Type], block)
	}
	if err := d.defineVariables(blocks["variable"], blocks["variables"], vars); err != nil {
		return nil, err
	}
	d.defineLocals(blocks["locals"])

	file := &File{Job: new(api.Job), source: s}
	switch jobs := blocks["job"]; {
	case len(jobs) == 0:
		d.fail(hcl.Range{}, `there is no job block: write job "NAME" { ... }`)
	case len(jobs) > 1:
		d.fail(jobs[1].TypeRange, "a file has only one job block")
	default:
		file.root = d.block(reflect.ValueOf(file.Job).Elem(), instance{jobs[0], jobs[0].Labels, d.global})
	}
	if d.errs != nil {
		slices.SortStableFunc(d.errs, func(a, b Error) int { return cmp.Compare(a.Line, b.Line) })
		return nil, d.errs
	}
	return file, nil
}

func (d *decoder) fail(at hcl.Range, format string, args ...any) {
	if len(d.errs) >= maxErrors {
		return
	}
	// The body of a dynamic block is read many times.
	if err := d.source.errorAt(at.Start.Byte, format, args...)[0]; !slices.Contains(d.errs, err) {
		d.errs = append(d.errs, err)
	}
}

func (d *decoder) unknown(at hcl.Range, name string, known []string) {
	if len(d.errs) < maxErrors {
		d.fail(at, "%s", unknownSetting(name, known))
	}
}

// syntax parses the file as HCL.
func (s *source) syntax() (*hclsyntax.Body, Errors) {
	if errs := s.checkTokens(); errs != nil {
		return nil, errs
	}
	file, diags := hclsyntax.ParseConfig(s.text, s.name, hcl.InitialPos)
	if diags.HasErrors() {
		return nil, s.diagnose(diags)
	}
	return file.Body.(*hclsyntax.Body), nil
}

func (s *source) diagnose(diags hcl.Diagnostics) (errs Errors) {
	for _, diag := range diags[:min(len(diags), maxErrors)] {
		errs = append(errs, s.errorAt(cmp.Or(diag.Subject, &hcl.Range{}).Start.Byte, "%s", describe(diag))...)
	}
	return errs
}

func describe(diag *hcl.Diagnostic) string {
	return fmt.Sprintf("%s: %.500s", diag.Summary, diag.Detail)
}

// checkTokens refuses what would exhaust HCL's parser, which recurses, or its
// numbers, which have any size. It also explains a mistake that HCL does not.
func (s *source) checkTokens() Errors {
	tokens, _ := hclsyntax.LexConfig(s.text, s.name, hcl.InitialPos) // the parser reports these
	depth, operators := 0, 0
	for _, t := range tokens {
		switch t.Type {
		case hclsyntax.TokenOBrace, hclsyntax.TokenOBrack, hclsyntax.TokenOParen, hclsyntax.TokenTemplateInterp, hclsyntax.TokenTemplateControl:
			depth++
			if depth > maxNesting {
				return s.errorAt(t.Range.Start.Byte, "nested deeper than the limit of %d", maxNesting)
			}
		case hclsyntax.TokenCBrace, hclsyntax.TokenCBrack, hclsyntax.TokenCParen, hclsyntax.TokenTemplateSeqEnd:
			depth = max(depth-1, 0)
		case hclsyntax.TokenBang, hclsyntax.TokenMinus, hclsyntax.TokenQuestion, hclsyntax.TokenStar:
			operators++
			if operators > maxOperators {
				return s.errorAt(t.Range.Start.Byte, "more operators than the limit of %d", maxOperators)
			}
		case hclsyntax.TokenLessThan:
			if bytes.HasPrefix(s.text[t.Range.End.Byte:], []byte("<")) {
				return s.errorAt(t.Range.Start.Byte, "a heredoc starts with <<NAME at the end of a line: remove what follows, even a space")
			}
		case hclsyntax.TokenNumberLit:
			if _, exponent, _ := bytes.Cut(bytes.ToLower(t.Bytes), []byte("e")); len(t.Bytes) > 100 || len(exponent) > 3 {
				return s.errorAt(t.Range.Start.Byte, "this number is too large: put it in quotes if it is text")
			}
		}
	}
	return nil
}

// attributes returns a body's attributes in the order of the file.
func attributes(body *hclsyntax.Body) []*hclsyntax.Attribute {
	return slices.SortedFunc(maps.Values(body.Attributes), func(a, b *hclsyntax.Attribute) int {
		return cmp.Compare(a.SrcRange.Start.Byte, b.SrcRange.Start.Byte)
	})
}
