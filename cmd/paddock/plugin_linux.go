package main

import "github.com/paddock-sandbox/paddock/driver"

// servePlugin serves Nomad if Nomad started this process, and reports whether it did.
func servePlugin() bool {
	if !driver.Launched() {
		return false
	}
	driver.Serve()
	return true
}
