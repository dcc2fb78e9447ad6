// Command paddock-guest is the first process of every sandbox. It is embedded in
// the paddock binary, and of no use by itself.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/paddock-sandbox/paddock/internal/guest"
)

// A launcher changes its thread and then replaces the process, whose number is the
// main thread's.
func init() { runtime.LockOSThread() }

func main() {
	if err := guest.Main(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "paddock-guest:", err)
		os.Exit(1)
	}
}
