package main

import (
	"embed"

	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
)

// The programs are embedded here, where a change to one recompiles no other package.
//
//go:embed bin
var programs embed.FS

func init() { embedded.Provide(programs) }
