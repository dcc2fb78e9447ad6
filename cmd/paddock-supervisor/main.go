// Command paddock-supervisor looks after one sandbox. It is embedded in the paddock
// binary, and of no use by itself.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "paddock:", err)
		os.Exit(2)
	}
}

func run(args []string) error {
	if len(args) != 2 || args[0] != sandbox.SuperviseCommand {
		return errors.New("only paddock itself starts supervisors")
	}
	heap.RelaxGC()
	thread.RelaxTimers()
	if err := embedded.Inherit(); err != nil {
		return err
	}
	return supervisor.Main()
}
