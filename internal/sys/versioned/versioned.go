// Package versioned reads the JSON files that outlive a release. Each has a "version",
// and docs/formats.md says when that changes.
package versioned

import (
	"encoding/json"
	"errors"
	"fmt"
)

// ErrNewer is the error for what a later release wrote. Such a file is not damaged, and
// neither it nor what it describes may be collected.
var ErrNewer = errors.New("a later release wrote it, and is needed to read it")

// Check refuses a version after the newest that this release knows.
func Check(version, newest int) error {
	if version > newest {
		return fmt.Errorf("it has format version %d, and this Paddock reads up to %d: %w", version, newest, ErrNewer)
	}
	return nil
}

// Decode is [json.Unmarshal] for an object with a version from 1 to newest. That is read
// first, since a later format may give any other field another type.
func Decode(data []byte, newest int, v any) error { return decode(data, 0, newest, v) }

// DecodeOptional is like [Decode], for a format whose first files did not say their version.
func DecodeOptional(data []byte, newest int, v any) error { return decode(data, 1, newest, v) }

func decode(data []byte, unstated, newest int, v any) error {
	head := struct {
		Version int `json:"version"`
	}{unstated}
	if err := json.Unmarshal(data, &head); err != nil {
		return err
	}
	if head.Version < 1 {
		return errors.New("it has no format version")
	}
	if err := Check(head.Version, newest); err != nil {
		return err
	}
	return json.Unmarshal(data, v)
}
