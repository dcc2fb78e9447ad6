package jobspec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	ctyjson "github.com/zclconf/go-cty/cty/json"
)

type variable struct {
	at          hcl.Range
	kind        cty.Type
	value       *cty.Value
	validations []*hclsyntax.Block
}

// defineVariables evaluates var. It returns an error for a mistake outside the job's file.
func (d *decoder) defineVariables(single, several []*hclsyntax.Block, given Variables) error {
	declared := map[string]*variable{}
	declare := func(name string, v *variable, fallback *hclsyntax.Attribute) {
		if declared[name] != nil {
			d.fail(v.at, "the variable %q is declared twice", name)
		}
		declared[name] = v
		if fallback != nil {
			value, _ := d.eval(fallback.Expr, d.global)
			v.value = &value
			if v.kind == cty.DynamicPseudoType && value.Type().IsPrimitiveType() {
				v.kind = value.Type()
			}
		}
	}
	for _, block := range several {
		for _, attr := range attributes(block.Body) {
			declare(attr.Name, &variable{at: attr.NameRange, kind: cty.DynamicPseudoType}, attr)
		}
	}
	for _, block := range single {
		if len(block.Labels) != 1 {
			d.fail(block.TypeRange, `a variable block has one label: write variable "NAME"`)
			continue
		}
		d.only(block.Body, "type", "default", "description", "sensitive")
		v := &variable{at: block.TypeRange, kind: cty.DynamicPseudoType, validations: block.Body.Blocks}
		if attr := block.Body.Attributes["type"]; attr != nil {
			kind, diags := typeexpr.TypeConstraint(attr.Expr)
			v.kind = kind
			if diags.HasErrors() {
				d.fail(attr.Expr.Range(), "%s", describe(diags[0]))
			}
		}
		declare(block.Labels[0], v, block.Body.Attributes["default"])
	}
	if err := given.apply(declared); err != nil {
		return err
	}

	values := map[string]cty.Value{}
	for name, v := range declared {
		values[name] = cty.DynamicVal
		if v.value == nil {
			d.fail(v.at, "the variable %q has no value: give it a default, or pass -var %[2]s=VALUE", name, name)
		} else if value, err := convert.Convert(*v.value, v.kind); err != nil {
			d.fail(v.at, "the value of the variable %q is not of type %s: %v", name, typeexpr.TypeString(v.kind), err)
		} else {
			values[name] = value
		}
	}
	d.global.Variables["var"] = cty.ObjectVal(values)
	for _, v := range declared {
		for _, block := range v.validations {
			d.validate(block)
		}
	}
	return nil
}

func (d *decoder) validate(block *hclsyntax.Block) {
	condition, explanation := block.Body.Attributes["condition"], block.Body.Attributes["error_message"]
	if block.Type != "validation" || condition == nil || explanation == nil {
		d.fail(block.TypeRange, "the only block in a variable is validation, with condition and error_message")
		return
	}
	var valid bool
	if ok := d.assign(&valid, condition, d.global); !ok || valid {
		return
	}
	var message string
	if ok := d.assign(&message, explanation, d.global); ok {
		d.fail(condition.Expr.Range(), "%s", message)
	}
}

// apply replaces defaults. Only an assignment must name a declared variable,
// since the environment and a file may serve many jobs.
func (given Variables) apply(declared map[string]*variable) error {
	for _, entry := range given.Environ {
		entry, ours := strings.CutPrefix(entry, "NOMAD_VAR_")
		if name, text, _ := strings.Cut(entry, "="); ours && declared[name] != nil {
			if err := declared[name].parse("NOMAD_VAR_"+name, text); err != nil {
				return err
			}
		}
	}
	for _, path := range given.Files {
		values, err := readVariables(path)
		if err != nil {
			return err
		}
		for name, value := range values {
			if declared[name] != nil {
				declared[name].value = &value
			}
		}
	}
	for _, assignment := range given.Assignments {
		name, text, ok := strings.Cut(assignment, "=")
		if !ok {
			return fmt.Errorf("-var %s: write NAME=VALUE", name)
		}
		if declared[name] == nil {
			return fmt.Errorf("-var: the job has no such variable: %s", unknownSetting(name, slices.Sorted(maps.Keys(declared))))
		}
		if err := declared[name].parse("-var "+name, text); err != nil {
			return err
		}
	}
	return nil
}

// parse takes text as it is for a simple type, and as an expression for the others.
func (v *variable) parse(origin, text string) error {
	if v.kind.IsPrimitiveType() || v.kind == cty.DynamicPseudoType && (v.value == nil || v.value.IsNull()) {
		v.value = new(cty.StringVal(text))
		return nil
	}
	values, err := constants(&source{origin, []byte("value = " + text + "\n")})
	v.value = new(values["value"])
	return err
}

func readVariables(path string) (map[string]cty.Value, error) {
	raw, err := readFile(path)
	if err != nil {
		return nil, err
	}
	s, err := newSource(path, raw)
	if err != nil {
		return nil, err
	}
	if !s.isJSON() {
		return constants(s)
	}
	var object ctyjson.SimpleJSONValue
	if _, err := DecodeJSON(s.text, &object); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return object.AsValueMap(), nil
}

// constants reads a file of assignments that refer to nothing.
func constants(s *source) (map[string]cty.Value, error) {
	body, errs := s.syntax()
	if errs != nil {
		return nil, errs
	}
	d := &decoder{source: s, budget: maxWork, global: &hcl.EvalContext{Variables: map[string]cty.Value{}}}
	values := map[string]cty.Value{}
	for _, attr := range d.justAttributes(body) {
		values[attr.Name], _ = d.eval(attr.Expr, d.global)
	}
	if d.errs != nil {
		return nil, d.errs
	}
	return values, nil
}

// defineLocals evaluates local. One may use another, in any order.
func (d *decoder) defineLocals(blocks []*hclsyntax.Block) {
	written, values := map[string]*hclsyntax.Attribute{}, map[string]cty.Value{}
	for _, block := range blocks {
		for _, attr := range d.justAttributes(block.Body) {
			if written[attr.Name] != nil {
				d.fail(attr.NameRange, "the local %q is defined twice", attr.Name)
			}
			written[attr.Name] = attr
		}
	}
	var resolve func(name string) cty.Value
	resolve = func(name string) cty.Value {
		attr := written[name]
		if value, seen := values[name]; seen {
			if !value.IsKnown() && d.errs == nil {
				d.fail(attr.NameRange, "the local %q depends on itself", name)
			}
			return value
		}
		values[name] = cty.DynamicVal
		used := map[string]cty.Value{}
		for _, reference := range attr.Expr.Variables() {
			if other := localName(reference); written[other] != nil {
				used[other] = resolve(other)
			}
		}
		d.global.Variables["local"] = cty.ObjectVal(used)
		values[name], _ = d.eval(attr.Expr, d.global)
		return values[name]
	}
	for _, name := range slices.Sorted(maps.Keys(written)) {
		resolve(name)
	}
	d.global.Variables["local"] = cty.ObjectVal(values)
}

// localName returns the NAME of local.NAME, and nothing for another reference.
func localName(reference hcl.Traversal) string {
	if len(reference) > 1 && reference.RootName() == "local" {
		if step, ok := reference[1].(hcl.TraverseAttr); ok {
			return step.Name
		}
	}
	return ""
}
