package policy

import "fmt"

// A Size is a number of bytes.
type Size int64

// Binary units of Size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
)

func (s Size) String() string { return fmt.Sprintf("%dB", int64(s)) }
