package usage

import (
	"bytes"
	"runtime"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

const (
	opening = `event: message_start
data: {"type":"message_start","message":{"model":"claude","content":[],"usage":{"input_tokens":10,"cache_creation_input_tokens":5,"output_tokens":1}}}

data: {"type":"content_block_start","content_block":{"type":"tool_use","input":{}}}

data: {"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":"0123456789abcdefghij"}}

`
	chunk = `data: {"model":"gpt","choices":[{"delta":{"content":"12345678","tool_calls":[{"id":null}]}}],"usage":null}` + "\n\n"
)

var replies = map[string]struct {
	body string
	want summary.ModelUsage
}{
	"a message": {
		`{"content": [{"type": "text", "text": "a \"usage\": {\\"}, {"type": "tool_use", "input": {"model": "x", "usage": {"input_tokens": 999}}}],
		  "model": "claude", "usage": {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 5, "details": {"output_tokens": 999}}}`,
		summary.ModelUsage{Model: "claude", InputTokens: 7, OutputTokens: 5, ToolCalls: 1},
	},
	"a stream":             {opening + `data: {"type":"message_delta","usage":{"input_tokens":10,"output_tokens":9}}`, summary.ModelUsage{Model: "claude", InputTokens: 15, OutputTokens: 9, ToolCalls: 1}},
	"a stream cut short":   {opening, summary.ModelUsage{Model: "claude", InputTokens: 15, OutputTokens: 5, ToolCalls: 1, Estimated: true}},
	"chunks with usage":    {chunk + `data: {"choices":[],"usage":{"prompt_tokens":2,"completion_tokens":3}}` + "\n\ndata: [DONE]\n\n", summary.ModelUsage{Model: "gpt", InputTokens: 2, OutputTokens: 3}},
	"chunks without":       {": PROCESSING\n\n" + chunk + chunk + "data: [DONE]\n\n", summary.ModelUsage{Model: "gpt", InputTokens: 100, OutputTokens: 4, Estimated: true}},
	"other kinds of chunk": {`data: {"model":"gpt","choices":[{"delta":{"function_call":{"arguments":"1234"},"reasoning_content":"1234","refusal":"1234"}}]}`, summary.ModelUsage{Model: "gpt", InputTokens: 100, OutputTokens: 3, Estimated: true}},
	"embeddings":           {`{"data":[{"embedding":[0.1,-2e3]}],"model":"e","usage":{"prompt_tokens":8}}`, summary.ModelUsage{Model: "e", InputTokens: 8}},
	"a count of tokens":    {`{"input_tokens": 12}`, summary.ModelUsage{}},
	"no reply":             {"", summary.ModelUsage{InputTokens: 100, Estimated: true}},
	"absurd counts":        {`{"usage":{"input_tokens":-5,"output_tokens":9223372036854775807}}`, summary.ModelUsage{OutputTokens: summary.MaxTokens}},
	"nested beyond belief": {`{"a":` + strings.Repeat(`{"b":[`, 5000) + strings.Repeat(`]}`, 5000) + `,"usage":{"input_tokens":1}}`, summary.ModelUsage{InputTokens: 1}},
}

func measure(body []byte, piece int) summary.ModelUsage {
	m := NewMeter()
	for ; len(body) > 0; body = body[min(piece, len(body)):] {
		_, _ = m.Write(body[:min(piece, len(body))])
	}
	return m.Total(400)
}

func TestReplies(t *testing.T) {
	for name, c := range replies {
		for _, piece := range []int{1, 7, 1 << 20} {
			if got := measure([]byte(c.body), piece); got != c.want {
				t.Errorf("%s in pieces of %d: got %+v, want %+v", name, piece, got, c.want)
			}
		}
	}
}

func TestLargeRepliesAreNotHeld(t *testing.T) {
	body := []byte(`{"data":"` + strings.Repeat("A", 16<<20) + `","usage":{"output_tokens":7}}`)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	got := measure(body, 16<<10)
	runtime.ReadMemStats(&after)
	if spent := after.TotalAlloc - before.TotalAlloc; got.OutputTokens != 7 || spent > 64<<10 {
		t.Errorf("got %+v with %d bytes", got, spent)
	}
}

func FuzzPiecesDoNotMatter(f *testing.F) {
	for _, c := range replies {
		f.Add([]byte(c.body[:min(len(c.body), 1000)]))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if whole, bytewise := measure(bytes.Clone(body), len(body)), measure(body, 1); whole != bytewise {
			t.Errorf("%+v whole, and %+v byte by byte", whole, bytewise)
		}
	})
}
