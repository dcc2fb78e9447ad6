// Idle is the init of the bare VM that the benchmarks compare with. It loads the
// modules that Paddock's agent would, says so, and waits to be killed.
package main

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func main() {
	if os.Getpid() != 1 {
		panic("only a VM's first process may load its modules")
	}
	modules, _ := filepath.Glob("/modules/*.ko") // the pattern is sound
	for _, path := range modules {
		module, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(module, "")
		}
		if err != nil {
			panic(path + ": " + err.Error())
		}
	}
	_, _ = os.Stdout.WriteString("ready\n")
	for {
		_ = unix.Pause()
	}
}
