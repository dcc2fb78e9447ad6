package summary

import (
	"cmp"
	"time"
)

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
	// Estimated says that the reply gave no final count, so the request kept its reservation.
	Estimated bool `json:"estimated,omitempty"`
}

// Tokens returns what counts against a budget.
func (u ModelUsage) Tokens() int { return ClampTokens(u.InputTokens) + ClampTokens(u.OutputTokens) }

// Or fills in a request's usage from its reservation. If the counts are not final, each
// is at least what was reserved.
func (u ModelUsage) Or(reserved ModelUsage) ModelUsage {
	if u.Estimated {
		u.InputTokens = max(u.InputTokens, reserved.InputTokens)
		u.OutputTokens = max(u.OutputTokens, reserved.OutputTokens)
	}
	if u.Tokens() == 0 {
		return ModelUsage{}
	}
	u.Model = cmp.Or(u.Model, reserved.Model)
	return u
}

// A ModelTotal is what a sandbox's requests to one model have used.
type ModelTotal struct {
	Model        string `json:"model"`
	Requests     int    `json:"requests"`
	InputTokens  int    `json:"input_tokens"`
	OutputTokens int    `json:"output_tokens"`
	// EstimatedTokens are those of the input and output that are reservations, and not final counts.
	EstimatedTokens int `json:"estimated_tokens,omitempty"`
}

// Add counts one request.
func (t *ModelTotal) Add(u ModelUsage) {
	t.Requests++
	t.InputTokens += ClampTokens(u.InputTokens)
	t.OutputTokens += ClampTokens(u.OutputTokens)
	if u.Estimated {
		t.EstimatedTokens += u.Tokens()
	}
}

// Merge adds another total of the same model.
func (t *ModelTotal) Merge(other ModelTotal) {
	t.Requests += other.Requests
	t.InputTokens += other.InputTokens
	t.OutputTokens += other.OutputTokens
	t.EstimatedTokens += other.EstimatedTokens
}

// Without returns what is left of the total once a part of it is taken away.
func (t ModelTotal) Without(part ModelTotal) ModelTotal {
	t.Merge(ModelTotal{Requests: -part.Requests, InputTokens: -part.InputTokens, OutputTokens: -part.OutputTokens, EstimatedTokens: -part.EstimatedTokens})
	return t
}

// AddModelTotal merges more into the total of its model, or appends it.
func AddModelTotal(totals []ModelTotal, more ModelTotal) []ModelTotal {
	for i := range totals {
		if totals[i].Model == more.Model {
			totals[i].Merge(more)
			return totals
		}
	}
	return append(totals, more)
}

// TotalTokens returns the input and output of all models together.
func TotalTokens(totals []ModelTotal) (tokens int) {
	for _, t := range totals {
		tokens += t.InputTokens + t.OutputTokens
	}
	return tokens
}

// ClampTokens keeps a count of tokens that an upstream claims from being negative or overflowing a sum.
func ClampTokens(n int) int { return min(max(n, 0), MaxTokens) }
