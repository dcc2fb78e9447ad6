//go:build !linux

package main

// servePlugin does nothing, since the driver needs Linux.
func servePlugin() bool { return false }
