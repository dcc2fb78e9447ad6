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

// MaxTokens keeps sums of what an upstream claims from overflowing.
const MaxTokens = 1 << 40

// ModelUsage is what one request used. Input includes what was read from or written to a cache.
type ModelUsage struct {
	Model        string `json:"model,omitempty"`
	InputTokens  int    `json:"input_tokens,omitempty"`
	OutputTokens int    `json:"output_tokens,omitempty"`
	ToolCalls    int    `json:"tool_calls,omitempty"`
	// Estimated says that the reply gave no final count, so sizes were used.
	Estimated bool `json:"estimated,omitempty"`
}

// Tokens returns what counts against a budget.
func (u ModelUsage) Tokens() int { return ClampTokens(u.InputTokens) + ClampTokens(u.OutputTokens) }

// ClampTokens keeps a count of tokens that an upstream claims from being negative or overflowing a sum.
func ClampTokens(n int) int { return min(max(n, 0), MaxTokens) }
