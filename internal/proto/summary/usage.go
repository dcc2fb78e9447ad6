package summary

import "time"

// Usage is what a sandbox has consumed, as the host measures it: the workload
// with its gateway and VMM.
type Usage struct {
	CPU          time.Duration `json:"cpu_ns"`
	UserCPU      time.Duration `json:"user_cpu_ns"`
	SystemCPU    time.Duration `json:"system_cpu_ns"`
	ThrottledCPU time.Duration `json:"throttled_ns"`
	Memory       uint64        `json:"memory_bytes,omitempty"`
	PeakMemory   uint64        `json:"peak_memory_bytes"`
	Output       int64         `json:"output_bytes"`
}
