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
)

// cloudHypervisor is the release that Paddock is tested with.
var cloudHypervisor = pinned{
	url:    "https://github.com/cloud-hypervisor/cloud-hypervisor/releases/download/v53.0/cloud-hypervisor-static",
	size:   7_062_256,
	sha256: "448af3d4e59b22c2987f7df94c213ad40fb53a10d437e42b5ee6c4fce7c29ecc",
}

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
		return cloudHypervisor.install(ctx, filepath.Join(args[0], args[1]))
	case len(args) == 3:
		return hashicorp{}.install(ctx, args[0], args[1], args[2])
	}
	return errors.New("usage: fetch DIR cloud-hypervisor, or fetch DIR nomad|vault VERSION")
}
