package jobspec

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// maxValues bounds memory, since three bytes can stand for a whole empty task.
const maxValues = 100_000

func parseJSON(s *source) (*File, error) {
	// Nomad takes a job with or without the wrapper.
	var either struct {
		api.Job
		Wrapped *api.Job `json:"Job"`
	}
	_, root, err := decodeJSON(s.text, &either)
	if mistake, ok := errors.AsType[jsonError](err); ok {
		return nil, s.errorAt(mistake.offset, "%s", mistake.text)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", s.name, err)
	}
	file := &File{&either.Job, s, root}
	if either.Wrapped != nil {
		file = &File{either.Wrapped, s, root.fields["Job"]}
	}
	if file.Job.ID == nil && file.Job.Name == nil {
		return nil, s.errorAt(file.root.offset, "this is not a Nomad job, since it has no ID: `nomad job run -output` prints the form to use")
	}
	return file, nil
}

// DecodeJSON reads an object into the struct that v points to, as Nomad would.
// It also returns the object in a form that every decoder reads alike: the keys
// that v knows are spelt as v spells them, and the others are kept. A key that is
// given twice is an error.
func DecodeJSON(data []byte, v any) (map[string]any, error) {
	object, _, err := decodeJSON(data, v)
	return object, err
}

func decodeJSON(data []byte, v any) (map[string]any, *offsets, error) {
	r := &jsonReader{Decoder: json.NewDecoder(bytes.NewReader(data)), data: data}
	r.UseNumber()
	value, root, err := r.value(reflect.TypeOf(v), 0)
	if err != nil {
		return nil, nil, err
	}
	object, ok := value.(map[string]any)
	if !ok {
		return nil, nil, jsonError{root.offset, "a JSON object is required"}
	}
	if end := r.offset(); len(bytes.TrimSpace(data[r.InputOffset():])) > 0 {
		return nil, nil, jsonError{end, "there is more text after the JSON object"}
	}
	err = json.Unmarshal(data, v)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = jsonError{int(wrong.Offset) - 1, fmt.Sprintf("%s: a JSON %s cannot be used as %s", wrong.Field, wrong.Value, wrong.Type)}
	}
	return object, root, err
}

type jsonError struct {
	offset int
	text   string
}

func (e jsonError) Error() string { return e.text }

type jsonReader struct {
	*json.Decoder
	data   []byte
	values int
}

// offset is where the next token starts.
func (r *jsonReader) offset() int {
	return len(r.data) - len(bytes.TrimLeft(r.data[r.InputOffset():], " \t\r\n,:"))
}

func (r *jsonReader) token() (json.Token, error) {
	offset := r.offset()
	token, err := r.Token()
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return nil, jsonError{offset, "the JSON ends too soon"}
	case err != nil:
		return nil, jsonError{offset, "this is not JSON: " + err.Error()}
	}
	return token, nil
}

// value reads what will be decoded as a t.
func (r *jsonReader) value(t reflect.Type, depth int) (any, *offsets, error) {
	at := &offsets{offset: r.offset()}
	r.values++
	if r.values > maxValues {
		return nil, nil, jsonError{at.offset, fmt.Sprintf("more values than the limit of %d", maxValues)}
	}
	token, err := r.token()
	if _, opens := token.(json.Delim); !opens {
		return token, at, err
	}
	if depth == maxNesting {
		return nil, nil, jsonError{at.offset, fmt.Sprintf("nested deeper than the limit of %d", maxNesting)}
	}
	var value any
	if token == json.Delim('{') {
		value, err = r.object(indirect(t), at, depth+1)
	} else {
		value, err = r.array(indirect(t), at, depth+1)
	}
	if err == nil {
		_, err = r.token()
	}
	return value, at, err
}

func (r *jsonReader) array(t reflect.Type, at *offsets, depth int) ([]any, error) {
	if t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	items := []any{}
	for r.More() {
		item, itemAt, err := r.value(t, depth)
		if err != nil {
			return nil, err
		}
		items, at.items = append(items, item), append(at.items, itemAt)
	}
	return items, nil
}

func (r *jsonReader) object(t reflect.Type, at *offsets, depth int) (map[string]any, error) {
	object := map[string]any{}
	for r.More() {
		offset := r.offset()
		token, err := r.token()
		if err != nil {
			return nil, err
		}
		key, _ := token.(string) // the decoder gives nothing else here
		key, valueType := member(t, key)
		if _, repeated := object[key]; repeated {
			return nil, jsonError{offset, fmt.Sprintf("the key %.100q is given twice: keep one", key)}
		}
		value, valueAt, err := r.value(valueType, depth)
		if err != nil {
			return nil, err
		}
		object[key] = value
		at.set(key, valueAt)
	}
	return object, nil
}

// member says how t spells a key, and the type of its value. A struct's fields
// match in any case, unlike the keys of a map.
func member(t reflect.Type, key string) (string, reflect.Type) {
	if t.Kind() == reflect.Map {
		return key, t.Elem()
	}
	if t.Kind() == reflect.Struct {
		for field := range t.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			name = cmp.Or(name, field.Name)
			if !field.Anonymous && strings.EqualFold(name, key) {
				return name, field.Type
			}
		}
		for field := range t.Fields() {
			if field.Anonymous {
				return member(indirect(field.Type), key) // Nomad's requests embed at most one struct
			}
		}
	}
	return key, reflect.TypeFor[any]()
}

func indirect(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
