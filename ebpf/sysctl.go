package ebpf

import (
	"fmt"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// A SysctlRange bounds the number that a kernel setting may be given. The zero value permits any text.
type SysctlRange struct{ Min, Max uint64 }

// LimitSysctls lets the processes in and below a cgroup change only the kernel settings whose
// paths below /proc/sys have one of the prefixes, within the range of the longest.
// It holds for as long as the cgroup exists.
func LimitSysctls(cgroup *os.File, prefixes map[string]SysctlRange) error {
	var objects sysctlObjects
	if err := loadSysctlObjects(&objects, nil); err != nil {
		return fmt.Errorf("load the eBPF limit on kernel settings: %w", err)
	}
	defer objects.Close()
	for prefix, bounds := range prefixes {
		name := struct {
			Bits uint32
			Text [128]byte
		}{Bits: 8 * uint32(len(prefix))}
		copy(name.Text[:], prefix)
		if err := objects.PaddockSettings.Put(name, bounds); err != nil {
			return fmt.Errorf("permit the kernel setting %s: %w", prefix, err)
		}
	}
	err := link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(cgroup.Fd()), Program: objects.PaddockSysctl, Attach: ebpf.AttachCGroupSysctl})
	if err != nil {
		return fmt.Errorf("attach the eBPF limit on kernel settings: %w", err)
	}
	return nil
}
