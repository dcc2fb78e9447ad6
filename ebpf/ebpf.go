// Package ebpf holds Paddock's kernel programs and their loaders:
//
//   - a [Firewall] confines the sockets of the gateway and the VMM,
//   - [Steer] hands every connection of a workload to its gateway,
//   - [LimitSysctls] keeps a guest's root from the settings that would free it,
//   - an [Audit] reports what a workload asks of its kernel, and
//   - a [Tripwire] kills any program that the gateway or the VMM starts.
//
// A host loads the firewall, the audit and the tripwire once, and keeps them for all its
// sandboxes until [Unload].
//
// The compiled objects are committed, so building needs no C compiler. They
// serve amd64 and arm64 and, through BTF, every kernel.
package ebpf

import "github.com/cilium/ebpf"

//go:generate -command compile go tool bpf2go -go-package ebpf -cflags "-O2 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu"
//go:generate compile -target bpfel -type destination firewall c/firewall.c
//go:generate compile -target bpfel steer c/steer.c
//go:generate compile -target bpfel sysctl c/sysctl.c
//go:generate compile -target bpfel -type trip tripwire c/tripwire.c
//go:generate compile -target amd64,arm64 -type event -type kind -type flag -type method audit c/audit.c

// loader returns a family's load function, for programs that take no settings.
func loader(read func() (*ebpf.CollectionSpec, error)) func() (*ebpf.Collection, error) {
	return func() (*ebpf.Collection, error) {
		spec, err := read()
		if err != nil {
			return nil, err
		}
		return ebpf.NewCollection(spec)
	}
}
