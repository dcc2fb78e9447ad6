package jobspec

import (
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	"github.com/zclconf/go-cty/cty/gocty"
	ctyjson "github.com/zclconf/go-cty/cty/json"
)

// A setting is a field of a struct that has an hcl tag.
type setting struct {
	value reflect.Value
	field string // its name in Go and JSON
	kind  string // "optional", "block", or empty for a required attribute
}

// settingsOf returns the settings of a struct by their names in HCL, and the
// field for its label, which is invalid if it takes none.
func settingsOf(v reflect.Value) (settings map[string]setting, label reflect.Value) {
	settings = map[string]setting{}
	for field, value := range v.Fields() {
		tag, tagged := field.Tag.Lookup("hcl")
		if name, kind, _ := strings.Cut(tag, ","); kind == "label" {
			label = value
		} else if tagged {
			settings[name] = setting{value, field.Name, kind}
		}
	}
	return settings, label
}

// block fills one of Nomad's structs.
func (d *decoder) block(v reflect.Value, b instance) *offsets {
	at := &offsets{offset: b.TypeRange.Start.Byte}
	settings, label := settingsOf(v)
	extras, finish := dialect(v.Addr().Interface(), at, len(b.labels) > 0)
	if extras != nil {
		more, otherLabel := settingsOf(reflect.ValueOf(extras).Elem())
		maps.Copy(settings, more)
		if otherLabel.IsValid() {
			label = otherLabel
		}
	}
	switch {
	case label.IsValid() && len(b.labels) == 1:
		allocate(label).SetString(b.labels[0])
	case label.IsValid():
		d.fail(b.TypeRange, `this block has one label: write %s "NAME"`, b.Type)
	case len(b.labels) > 0:
		d.fail(b.TypeRange, "%s takes no label", b.Type)
	}

	for _, attr := range attributes(b.Body) {
		switch s, known := settings[attr.Name]; {
		case !known:
			d.unknown(attr.NameRange, attr.Name, slices.Sorted(maps.Keys(settings)))
		case s.kind == "block" && s.value.Type() != reflect.TypeFor[map[string]string]():
			d.fail(attr.NameRange, "%s is a block: write %[1]s { ... } with no =", attr.Name)
		default:
			d.assign(s.value.Addr().Interface(), attr, b.ctx)
			at.set(s.field, offsetsOf(attr.Expr))
		}
	}
	for _, inner := range d.expand(b.Body, b.ctx) {
		switch s, known := settings[inner.Type]; {
		case !known:
			d.unknown(inner.TypeRange, inner.Type, slices.Sorted(maps.Keys(settings)))
		case s.kind != "block":
			d.fail(inner.TypeRange, "%s is not a block: write %[1]s = VALUE", inner.Type)
		default:
			d.nested(s, inner, at)
		}
	}
	for name, s := range settings {
		if s.kind == "" && s.value.Kind() != reflect.Pointer && at.fields[s.field] == nil {
			d.fail(b.TypeRange, "%s needs %s", b.Type, name)
		}
	}
	if finish != nil && d.errs == nil {
		finish()
	}
	return at
}

// nested stores a block in a setting of the block at parent.
func (d *decoder) nested(s setting, b instance, parent *offsets) {
	t := s.value.Type()
	switch {
	case t.Kind() == reflect.Slice:
		item := reflect.New(t.Elem()).Elem()
		parent.add(s.field, d.block(allocate(item), b))
		s.value.Set(reflect.Append(s.value, item))
	case t.Kind() == reflect.Map && t.Elem().Kind() == reflect.Pointer: // blocks by their labels
		item := reflect.New(t.Elem()).Elem()
		parent.add(s.field, d.block(allocate(item), b))
		if s.value.IsNil() {
			s.value.Set(reflect.MakeMap(t))
		}
		s.value.SetMapIndex(reflect.ValueOf(strings.Join(b.labels, "")), item)
	case parent.fields[s.field] != nil:
		d.fail(b.TypeRange, "only one %s block goes here: merge the two", b.Type)
	case t.Kind() != reflect.Map:
		parent.set(s.field, d.block(allocate(s.value), b))
	case t.Elem().Kind() == reflect.Interface:
		object, at := d.freeform(b.Block, b.ctx)
		s.value.Set(reflect.ValueOf(object))
		parent.set(s.field, at)
	default:
		at := &offsets{offset: b.TypeRange.Start.Byte}
		s.value.Set(reflect.MakeMap(t))
		for _, attr := range d.justAttributes(b.Body) {
			item := reflect.New(t.Elem())
			d.assign(item.Interface(), attr, b.ctx)
			s.value.SetMapIndex(reflect.ValueOf(attr.Name), item.Elem())
			at.set(attr.Name, offsetsOf(attr.Expr))
		}
		parent.set(s.field, at)
	}
}

// allocate returns v, or a new value that v then points to.
func allocate(v reflect.Value) reflect.Value {
	if v.Kind() != reflect.Pointer {
		return v
	}
	v.Set(reflect.New(v.Type().Elem()))
	return v.Elem()
}

// assign stores an attribute's value through a pointer. Null leaves it as it is.
func (d *decoder) assign(target any, attr *hclsyntax.Attribute, ctx *hcl.EvalContext) (ok bool) {
	value, ok := d.eval(attr.Expr, ctx)
	if !ok || value.IsNull() {
		return ok
	}
	if indirect(reflect.TypeOf(target).Elem()) == reflect.TypeFor[time.Duration]() && value.Type() == cty.String {
		duration, err := time.ParseDuration(value.AsString())
		if err != nil {
			d.fail(attr.Expr.Range(), `%s: Nomad takes a duration such as "90s" or "1h30m", with no unit above h`, attr.Name)
			return false
		}
		value = cty.NumberIntVal(int64(duration))
	}
	kind, err := gocty.ImpliedType(target)
	if err == nil {
		value, err = convert.Convert(value, kind)
	}
	if err == nil {
		err = gocty.FromCtyValue(value, target)
	}
	if err != nil {
		d.fail(attr.Expr.Range(), "%s: %v", attr.Name, err)
	}
	return err == nil
}

// freeform reads a block whose schema Nomad does not know, such as config. An
// inner block or an object literal becomes a list of one object, and so does
// each label. Dynamic blocks are not expanded.
func (d *decoder) freeform(block *hclsyntax.Block, ctx *hcl.EvalContext) (map[string]any, *offsets) {
	object, at := map[string]any{}, &offsets{offset: block.TypeRange.Start.Byte}
	for _, attr := range attributes(block.Body) {
		value, ok := d.eval(attr.Expr, ctx)
		if !ok || value.IsNull() {
			continue
		}
		var plain any
		data, err := ctyjson.SimpleJSONValue{Value: value}.MarshalJSON()
		if err == nil {
			err = json.Unmarshal(data, &plain)
		}
		if err != nil {
			d.fail(attr.Expr.Range(), "%s: %v", attr.Name, err)
		}
		if _, literal := attr.Expr.(*hclsyntax.ObjectConsExpr); literal {
			plain = []any{plain}
		}
		object[attr.Name] = plain
		at.set(attr.Name, offsetsOf(attr.Expr))
	}
	repeats := map[string][]any{}
	for _, inner := range block.Body.Blocks {
		content, innerAt := d.freeform(inner, ctx)
		for _, label := range slices.Backward(inner.Labels) {
			content = map[string]any{label: []any{content}}
		}
		repeats[inner.Type] = append(repeats[inner.Type], content)
		object[inner.Type] = repeats[inner.Type]
		at.add(inner.Type, innerAt)
	}
	return object, at
}

func offsetsOf(expr hclsyntax.Expression) *offsets {
	at := &offsets{offset: expr.Range().Start.Byte}
	switch expr := expr.(type) {
	case *hclsyntax.TupleConsExpr:
		for _, item := range expr.Exprs {
			at.items = append(at.items, offsetsOf(item))
		}
	case *hclsyntax.ObjectConsExpr:
		for _, item := range expr.Items {
			at.set(hcl.ExprAsKeyword(item.KeyExpr), offsetsOf(item.ValueExpr))
		}
	}
	return at
}

func (d *decoder) justAttributes(body *hclsyntax.Body) []*hclsyntax.Attribute {
	for _, block := range body.Blocks {
		d.fail(block.TypeRange, "no block goes here: write %s = VALUE", block.Type)
	}
	return attributes(body)
}

// only refuses a body's other attributes.
func (d *decoder) only(body *hclsyntax.Body, known ...string) {
	for _, attr := range attributes(body) {
		if !slices.Contains(known, attr.Name) {
			d.unknown(attr.NameRange, attr.Name, known)
		}
	}
}
