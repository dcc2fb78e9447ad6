// Package usage reads what a model's API says that a request used. It knows the
// replies of Anthropic's Messages and of OpenAI's Chat Completions, Embeddings and
// Responses, streamed or not, and keeps nothing else of them.
package usage

import (
	"bytes"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

// bytesPerToken is the providers' rule of thumb for English and for code.
const bytesPerToken = 4

// A Meter counts the tokens of one reply, whose body is written to it.
type Meter struct {
	scanner scanner
	model   string
	tools   int
	// A stream repeats its counts as they grow.
	input, cacheRead, cacheWrite, output int

	hasFinalCounts bool // the reply has given more than its opening counts
	objects        int
	generated      int // bytes of streamed output
}

// NewMeter returns a meter that has read nothing.
func NewMeter() *Meter {
	m := new(Meter)
	m.scanner.scalar, m.scanner.ended = m.observe, func() { m.objects++ }
	return m
}

// Write never fails.
func (m *Meter) Write(p []byte) (int, error) {
	m.scanner.write(p)
	return len(p), nil
}

func (m *Meter) observe(path, value []byte, length int) {
	// Anthropic's first event and OpenAI's last wrap a whole reply.
	path, opening := bytes.CutPrefix(path, []byte(".message"))
	path = bytes.TrimPrefix(path, []byte(".response"))
	count := func(total *int) {
		if n, err := strconv.Atoi(string(value)); err == nil {
			*total = max(*total, summary.ClampTokens(n))
			if !opening {
				m.hasFinalCounts = true
			}
		}
	}
	switch string(path) {
	case ".model":
		m.model = string(value)
	case ".usage.input_tokens", ".usage.prompt_tokens":
		count(&m.input)
	case ".usage.cache_read_input_tokens":
		count(&m.cacheRead)
	case ".usage.cache_creation_input_tokens":
		count(&m.cacheWrite)
	case ".usage.output_tokens", ".usage.completion_tokens":
		count(&m.output)
	case ".content.type", ".content_block.type", ".output.type":
		if bytes.HasSuffix(value, []byte("tool_use")) || bytes.HasSuffix(value, []byte("_call")) {
			m.tools++
		}
	case ".choices.message.tool_calls.id", ".choices.delta.tool_calls.id":
		if string(value) != "null" {
			m.tools++
		}
	case ".delta", ".delta.text", ".delta.thinking", ".delta.partial_json",
		".choices.text", ".choices.delta.content", ".choices.delta.refusal", ".choices.delta.reasoning", ".choices.delta.reasoning_content",
		".choices.delta.tool_calls.function.arguments", ".choices.delta.function_call.arguments":
		if string(value) != "null" {
			m.generated += length
		}
	}
}

// Reported returns what the reply has said so far.
func (m *Meter) Reported() summary.ModelUsage {
	return summary.ModelUsage{Model: m.model, InputTokens: m.input + m.cacheRead + m.cacheWrite, OutputTokens: m.output, ToolCalls: m.tools}
}

// Total returns what to charge for a request of some size. Where counts are missing
// it estimates them, or else a workload could hang up before they came, or ask for
// a stream without any, and spend for free.
func (m *Meter) Total(requestSize int) summary.ModelUsage {
	u := m.Reported()
	// A whole reply that names no model, such as a count of tokens, generated nothing.
	if m.hasFinalCounts || m.model == "" && m.objects == 1 && m.scanner.depth == 0 {
		return u
	}
	if u.InputTokens == 0 {
		u.InputTokens = tokensIn(requestSize)
	}
	u.OutputTokens, u.Estimated = max(u.OutputTokens, tokensIn(m.generated)), true
	return u
}

func tokensIn(size int) int { return (size + bytesPerToken - 1) / bytesPerToken }
