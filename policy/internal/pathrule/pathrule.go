// Package pathrule has the checks on file paths that policies and plans share.
package pathrule

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// KernelDirs are filled by the sandbox's kernel.
var KernelDirs = []string{"/dev", "/proc", "/sys"}

// Contains reports whether a clean path is dir or lies below it.
func Contains(dir, file string) bool { return file == dir || strings.HasPrefix(file, dir+"/") }

// Overlap reports whether one of two clean paths contains the other.
func Overlap(a, b string) bool { return Contains(a, b) || Contains(b, a) }

// CheckDirectory refuses a place in a sandbox that Paddock cannot fill or watch.
func CheckDirectory(s string) error {
	dir := path.Clean(s)
	if !path.IsAbs(dir) || dir == "/" || message.Printable(dir) != dir || slices.ContainsFunc(KernelDirs, func(k string) bool { return Contains(k, dir) }) {
		return fmt.Errorf(`%s will not do: write an absolute path outside %s, such as "/data"`, message.Quote(s), message.List(KernelDirs))
	}
	return nil
}
