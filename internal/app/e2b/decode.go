package e2b

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
)

// decode reads a JSON object, which may be absent, into the struct at v. A field that
// v lacks is an error, unless it is null or empty, as the SDKs send many.
func decode(data []byte, v any) error {
	if len(bytes.TrimSpace(data)) == 0 {
		return nil
	}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return invalid("a JSON object was expected: %v", err)
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		one, _ := json.Marshal(map[string]json.RawMessage{name: fields[name]}) // it has just been parsed
		decoder := json.NewDecoder(bytes.NewReader(one))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(v)
		if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return invalid("the field %.100q cannot take that %.100s", name, mistyped.Value)
		}
		if _, fromField := errors.AsType[*apiError](err); fromField {
			return err
		}
		if err != nil && !isBlank(fields[name]) {
			return invalid("the field %.100s is not supported", strings.TrimPrefix(err.Error(), "json: unknown field "))
		}
	}
	return nil
}

func isBlank(value []byte) bool {
	return slices.Contains([]string{"null", "{}", "[]"}, string(bytes.Join(bytes.Fields(value), nil)))
}

func isFalse(setting *bool) bool { return setting != nil && !*setting }

// seconds is a sandbox's time to live. It is never negative.
type seconds int32

// defaultTimeout is what the SDKs send when their caller gives none.
const defaultTimeout seconds = 300

func (s *seconds) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, (*int32)(s)); err != nil {
		return err
	}
	if *s < 0 {
		return invalid("timeout cannot be negative")
	}
	return nil
}

// duration is never zero, which to a supervisor would mean no expiry.
func (s seconds) duration() time.Duration { return max(time.Duration(s)*time.Second, time.Millisecond) }

// exceeds reports whether the caller chose to ask for more than limit.
func (s seconds) exceeds(limit time.Duration) bool {
	return s != defaultTimeout && time.Duration(s)*time.Second > limit
}

func errTooLong(left time.Duration) error {
	return invalid("timeout can be at most %d seconds, which is what the template's limits.timeout leaves; the operator can raise that", int(left.Seconds()))
}
