package summary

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
