// Command fetch downloads an official release into a directory, for tools/setup.
//
//	fetch DIR cloud-hypervisor
//	fetch DIR nomad|vault VERSION
//
// A program appears in DIR only once its download is verified.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/app/nodeinit/pinned"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "fetch:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	switch {
	case len(args) == 2 && args[1] == "cloud-hypervisor":
		return pinned.CloudHypervisor.Install(ctx, filepath.Join(args[0], args[1]))
	case len(args) == 3:
		return hashicorp{}.install(ctx, args[0], args[1], args[2])
	}
	return errors.New("usage: fetch DIR cloud-hypervisor, or fetch DIR nomad|vault VERSION")
}
