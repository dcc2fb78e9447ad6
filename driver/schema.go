package driver

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
)

// schemaOf describes a struct to Nomad by its hcl tags, so that a job file means
// the same to Nomad as to Paddock's own parser. It panics on a field that it
// cannot describe.
func schemaOf(t reflect.Type) *pb.Spec {
	fields := map[string]*pb.Spec{}
	for field := range t.Fields() {
		tag, tagged := field.Tag.Lookup("hcl")
		if !tagged {
			continue
		}
		name, kind, _ := strings.Cut(tag, ",")
		switch t := field.Type; {
		case kind != "block":
			required := kind != "optional" && t.Kind() != reflect.Pointer
			fields[name] = &pb.Spec{Block: &pb.Spec_Attr{Attr: &pb.Attr{Name: name, Type: hclType(t), Required: required}}}
		case t.Kind() == reflect.Slice:
			fields[name] = &pb.Spec{Block: &pb.Spec_BlockList{BlockList: &pb.BlockList{Name: name, Nested: schemaOf(t.Elem())}}}
		default:
			fields[name] = &pb.Spec{Block: &pb.Spec_BlockValue{BlockValue: &pb.Block{Name: name, Nested: schemaOf(t.Elem())}}}
		}
	}
	return &pb.Spec{Block: &pb.Spec_Object{Object: &pb.Object{Attributes: fields}}}
}

func hclType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "string"
	case reflect.Bool:
		return "bool"
	case reflect.Int:
		return "number"
	case reflect.Pointer:
		return hclType(t.Elem())
	case reflect.Slice:
		return "list(" + hclType(t.Elem()) + ")"
	default:
		panic(fmt.Sprintf("driver: no HCL type for %s", t))
	}
}

// decode returns the value that Nomad made of T's schema.
func decode[T any](data []byte) (value T, err error) {
	if len(data) == 0 {
		return value, nil
	}
	var loose any
	if err := msgpack.Unmarshal(data, &loose); err != nil {
		return value, err
	}
	if err := checkNumbers("", schemaOf(reflect.TypeFor[T]()), loose); err != nil {
		return value, err
	}
	decoder := msgpack.NewDecoder(bytes.NewReader(data))
	decoder.SetCustomStructTag("hcl")
	err = decoder.Decode(&value)
	return value, err
}

// checkNumbers refuses, by name, the numbers that are not ints. HCL has only one
// type of number, and sends the others as floats or strings.
func checkNumbers(path string, spec *pb.Spec, value any) error {
	var errs []error
	switch value := value.(type) {
	case map[string]any:
		fields := cmp.Or(spec.GetBlockValue().GetNested(), spec).GetObject().GetAttributes()
		for _, name := range slices.Sorted(maps.Keys(fields)) {
			errs = append(errs, checkNumbers(strings.TrimPrefix(path+"."+name, "."), fields[name], value[name]))
		}
	case []any:
		for _, block := range value {
			errs = append(errs, checkNumbers(path, spec.GetBlockList().GetNested(), block))
		}
	case float32, float64, string:
		if spec.GetAttr().GetType() == "number" {
			return fmt.Errorf("%s: %v is not a whole number of a sensible size", path, value)
		}
	}
	return errors.Join(errs...)
}
