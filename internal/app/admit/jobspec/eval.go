package jobspec

import (
	"bytes"
	"strconv"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
)

const (
	maxOperators = 10_000
	// maxWork bounds the values that a file's expressions make. Text counts one
	// for every bytesPerValue.
	maxWork       = 250_000
	bytesPerValue = 64
)

// eval returns an expression's value. After a mistake, here or in something that
// the expression uses, the value is unknown and ok is false.
func (d *decoder) eval(expr hclsyntax.Expression, ctx *hcl.EvalContext) (_ cty.Value, ok bool) {
	if d.budget < 0 {
		return cty.DynamicVal, false
	}
	d.prepare(expr, ctx)
	value, diags := expr.Value(ctx)
	if !d.spend(value, expr.Range()) {
		return cty.DynamicVal, false
	}
	for _, diag := range diags {
		at := expr.Range()
		if diag.Subject != nil {
			at = *diag.Subject
		}
		if unknown, ok := hcl.DiagnosticExtra[hclsyntax.FunctionCallUnknownDiagExtra](diag); ok {
			d.fail(at, "%s If Nomad has %s, check what `nomad job run -output` prints instead", diag.Detail, unknown.CalledFunctionName())
		} else {
			d.fail(at, "%s", describe(diag))
		}
	}
	if diags.HasErrors() || !value.IsWhollyKnown() {
		if d.errs == nil {
			d.fail(expr.Range(), "this has no value")
		}
		return cty.DynamicVal, false
	}
	return value, true
}

// prepare makes each reference to a name that the file does not define stand for
// its own text, which the node fills in. It also puts loops on the budget.
func (d *decoder) prepare(expr hclsyntax.Expression, ctx *hcl.EvalContext) {
	undefined := map[hcl.Range]bool{}
	for _, reference := range expr.Variables() {
		undefined[reference.SourceRange()] = !defines(ctx, reference.RootName())
	}
	_ = hclsyntax.VisitAll(expr, func(node hclsyntax.Node) hcl.Diagnostics {
		switch node := node.(type) {
		case *hclsyntax.FunctionCallExpr:
			if node.Name == "convert" && len(node.Args) == 2 { // whose second argument names types
				for _, keyword := range node.Args[1].Variables() {
					delete(undefined, keyword.SourceRange())
				}
			}
		case *hclsyntax.ScopeTraversalExpr:
			if undefined[node.Traversal.SourceRange()] {
				name := strconv.Itoa(node.SrcRange.Start.Byte) // which no file can spell
				d.global.Variables[name] = cty.StringVal(d.runtimeText(node.SrcRange))
				node.Traversal = hcl.Traversal{hcl.TraverseRoot{Name: name, SrcRange: node.SrcRange}}
			}
		case *hclsyntax.ForExpr:
			if _, done := node.CollExpr.(metered); !done {
				node.CollExpr, node.ValExpr = meter(node.CollExpr, d), meter(node.ValExpr, d)
			}
		}
		return nil
	})
}

func defines(ctx *hcl.EvalContext, name string) bool {
	for ; ctx != nil; ctx = ctx.Parent() {
		if _, ok := ctx.Variables[name]; ok {
			return true
		}
	}
	return false
}

// runtimeText returns a reference as ${...}, with the spaces that it was written with.
func (d *decoder) runtimeText(at hcl.Range) string {
	text := d.source.text
	before, after := bytes.TrimRight(text[:at.Start.Byte], " "), bytes.TrimLeft(text[at.End.Byte:], " ")
	if bytes.HasSuffix(before, []byte("${")) && bytes.HasPrefix(after, []byte("}")) {
		return string(text[len(before)-2 : len(text)-len(after)+1])
	}
	return "${" + string(at.SliceBytes(text)) + "}"
}

// spend charges a value to the budget, and reports whether there was enough.
func (d *decoder) spend(value cty.Value, at hcl.Range) bool {
	if d.budget < 0 {
		return false
	}
	for _, part := range cty.DeepValues(value) {
		d.budget--
		if part.Type() == cty.String && part.IsKnown() && !part.IsNull() {
			d.budget -= len(part.AsString()) / bytesPerValue
		}
		if d.budget < 0 {
			d.fail(at, "the file's expressions make more than the limit of %d values, or %dMB of text", maxWork, maxWork*bytesPerValue/1_000_000)
			return false
		}
	}
	return true
}

// A metered expression is part of a loop, and has no value once the budget is spent.
// The parentheses keep it visible to HCL's walks.
type metered struct {
	*hclsyntax.ParenthesesExpr
	decoder *decoder
}

func meter(expr hclsyntax.Expression, d *decoder) metered {
	return metered{&hclsyntax.ParenthesesExpr{Expression: expr, SrcRange: expr.Range()}, d}
}

func (m metered) Value(ctx *hcl.EvalContext) (cty.Value, hcl.Diagnostics) {
	value, diags := m.Expression.Value(ctx)
	if !m.decoder.spend(value, m.Range()) {
		return cty.DynamicVal, nil
	}
	return value, diags
}

// An instance is a block as written, or one repetition of a dynamic block.
type instance struct {
	*hclsyntax.Block
	labels []string
	ctx    *hcl.EvalContext
}

// expand returns a body's blocks, with dynamic blocks repeated.
func (d *decoder) expand(body *hclsyntax.Body, ctx *hcl.EvalContext) (blocks []instance) {
	for _, block := range body.Blocks {
		if block.Type == "dynamic" {
			blocks = append(blocks, d.repeat(block, ctx)...)
		} else {
			blocks = append(blocks, instance{block, block.Labels, ctx})
		}
	}
	return blocks
}

func (d *decoder) repeat(dynamic *hclsyntax.Block, ctx *hcl.EvalContext) (blocks []instance) {
	attrs, inner := dynamic.Body.Attributes, dynamic.Body.Blocks
	if len(dynamic.Labels) != 1 || attrs["for_each"] == nil || len(inner) != 1 || inner[0].Type != "content" {
		d.fail(dynamic.TypeRange, `a dynamic block is dynamic "KIND" with for_each and one content block`)
		return nil
	}
	d.only(dynamic.Body, "for_each", "iterator", "labels")
	iterator := dynamic.Labels[0]
	if attr := attrs["iterator"]; attr != nil {
		iterator = hcl.ExprAsKeyword(attr.Expr)
	}
	collection, ok := d.eval(attrs["for_each"].Expr, ctx)
	if !ok {
		return nil
	}
	if collection.IsNull() || !collection.CanIterateElements() {
		d.fail(attrs["for_each"].Expr.Range(), "for_each takes a list, a set or a map")
		return nil
	}
	content := &hclsyntax.Block{Type: dynamic.Labels[0], TypeRange: dynamic.TypeRange, Body: inner[0].Body}
	for key, value := range collection.Elements() {
		block := instance{Block: content, ctx: ctx.NewChild()}
		block.ctx.Variables = map[string]cty.Value{iterator: cty.ObjectVal(map[string]cty.Value{"key": key, "value": value})}
		if attr := attrs["labels"]; attr == nil || d.assign(&block.labels, attr, block.ctx) {
			blocks = append(blocks, block)
		}
	}
	return blocks
}
