package ebpf

import (
	"bytes"
	"errors"
	"fmt"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/paddock-sandbox/paddock/internal/sys/i386"
)

func auditFamily(full bool) family {
	table := rules()
	f := family{
		name:        "audit",
		version:     [][]byte{_AuditBytes, unsafe.Slice((*byte)(unsafe.Pointer(&table)), unsafe.Sizeof(table))},
		load:        func() (*ebpf.Collection, error) { return loadProbes(full, false, nil) },
		tracepoints: auditTracepoints(full, false),
	}
	if full {
		f.name = "full-audit"
	}
	return f
}

func auditTracepoints(full, inGuest bool) []tracepoint {
	calls := tracepoint{"sys_exit", auditProgPaddockSift}
	if inGuest {
		calls.program = auditProgPaddockCall
	}
	all := []tracepoint{{"sched_process_exec", auditProgPaddockExec}, {"sched_process_exit", auditProgPaddockExit}, calls}
	if full {
		all = append(all, tracepoint{"sys_enter", auditProgPaddockCount})
	}
	return all
}

// loadProbes takes this kernel's [AuditTypes], or nil to have it search all types.
func loadProbes(full, inGuest bool, types []byte) (*ebpf.Collection, error) {
	spec, err := loadAudit()
	if err != nil {
		return nil, err
	}
	used := map[string]*ebpf.ProgramSpec{}
	for _, t := range auditTracepoints(full, inGuest) {
		used[t.program] = spec.Programs[t.program]
	}
	spec.Programs = used
	err = errors.Join(
		spec.Variables[auditVarRules].Set(rules()),
		spec.Variables[auditVarCounterparts].Set(i386.Counterparts()),
		spec.Variables[auditVarReportReads].Set(full),
		spec.Variables[auditVarInGuest].Set(inGuest),
	)
	if err != nil {
		return nil, fmt.Errorf("configure the probes: %w", err)
	}
	var options ebpf.CollectionOptions
	if types != nil {
		options.Programs.KernelTypes, err = btf.LoadSpecFromReader(bytes.NewReader(types))
		if err != nil {
			return nil, fmt.Errorf("read the kernel's types: %w", err)
		}
	}
	return ebpf.NewCollectionWithOptions(spec, options)
}

// attachGuestProbes loads and attaches probes that only this process holds.
func attachGuestProbes(full bool, types []byte) (*programs, error) {
	objects, err := loadProbes(full, true, types)
	if err != nil {
		return nil, fmt.Errorf("load the eBPF audit: %w", err)
	}
	defer objects.Close()

	p := &programs{family: family{name: "audit"}, maps: map[string]*ebpf.Map{
		talliesMap: objects.DetachMap(talliesMap), ringsMap: objects.DetachMap(ringsMap),
	}}
	for _, t := range auditTracepoints(full, true) {
		l, err := t.attach(objects.Programs[t.program])
		if err != nil {
			return nil, errors.Join(fmt.Errorf("attach the eBPF audit: %w", err), p.close())
		}
		p.links = append(p.links, l)
	}
	return p, nil
}
