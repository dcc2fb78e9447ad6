//go:build !amd64

package machine

// readTSC is never called here, where VMs are refused.
func readTSC() uint64 { return 0 }
