// Package subnet fixes the addresses inside a sandbox. Every sandbox has the
// same ones, since no two share a network. They come from the benchmarking
// range of RFC 2544, which no real service should use.
package subnet

import "net/netip"

var (
	// Link holds the two ends of the sandbox's only network link.
	Link = netip.MustParsePrefix("198.18.0.0/30")
	// Gateway is the workload's router and name server.
	Gateway = netip.MustParseAddr("198.18.0.1")
	// Guest is the workload's own address.
	Guest = netip.MustParseAddr("198.18.0.2")
	// Names holds the synthetic addresses that stand for host names.
	Names = netip.MustParsePrefix("198.19.0.0/16")
)
