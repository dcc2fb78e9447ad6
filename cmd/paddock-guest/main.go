// Command paddock-guest is the first process of every sandbox. It is embedded in
// the paddock binary, and of no use by itself.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/paddock-sandbox/paddock/internal/guest"
)

// Init filters one thread, and then calls execve on it to become systemd. That must be
// the main thread, whose ID is the process's.
func init() { runtime.LockOSThread() }

func main() {
	if err := guest.Main(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "paddock-guest:", err)
		os.Exit(1)
	}
}
