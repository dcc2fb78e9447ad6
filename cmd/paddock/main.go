// Command paddock runs AI-agent tasks in sandboxes. The one binary is the command
// line and the Nomad plugin, and holds the programs that each sandbox is made of.
package main

import (
	"os"

	"github.com/paddock-sandbox/paddock/internal/app/cli"
)

func main() {
	if servePlugin() {
		return
	}
	os.Exit(cli.Main(os.Args[1:]))
}
