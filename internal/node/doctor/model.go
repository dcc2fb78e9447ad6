package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"

	"github.com/paddock-sandbox/paddock/internal/gateway/usage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// cheapModels are asked unless the operator names another. Bedrock's depend on the region and the account.
var cheapModels = map[string]string{
	"anthropic": "claude-haiku-4-5", "openai": "gpt-4.1-mini", "openrouter": "openai/gpt-4.1-mini", "gemini": "gemini-flash-latest",
}

// These ask for one call of a tool, in each API's format. Their arguments are the model, the prompt and the tool's schema.
const (
	toolPrompt = `"Call the tool report with the word ready. Do not answer in text."`
	toolSchema = `{"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}`

	messagesRequest = `{"model": %[1]s, "max_tokens": 1024, "messages": [{"role": "user", "content": %[2]s}],
		"tools": [{"name": "report", "description": "Reports a word.", "input_schema": %[3]s}]}`
	chatRequest = `{"model": %[1]s, "max_completion_tokens": 1024, "messages": [{"role": "user", "content": %[2]s}],
		"tools": [{"type": "function", "function": {"name": "report", "description": "Reports a word.", "parameters": %[3]s}}]}`
	geminiRequest = `{"generationConfig": {"maxOutputTokens": 1024}, "contents": [{"role": "user", "parts": [{"text": %[2]s}]}],
		"tools": [{"functionDeclarations": [{"name": "report", "description": "Reports a word.", "parameters": %[3]s}]}]}`
	converseRequest = `{"inferenceConfig": {"maxTokens": 1024}, "messages": [{"role": "user", "content": [{"text": %[2]s}]}],
		"toolConfig": {"tools": [{"toolSpec": {"name": "report", "description": "Reports a word.", "inputSchema": {"json": %[3]s}}}]}}`
)

func (p prober) toolRequest(model string) (path string, body []byte) {
	path, format := p.InferencePath()+"chat/completions", chatRequest
	switch p.Provider {
	case "anthropic":
		path, format = "/v1/messages", messagesRequest
	case "gemini":
		path, format = "/v1beta/models/"+url.PathEscape(model)+":generateContent", geminiRequest
	case "bedrock", "bedrock-api-key":
		path, format = "/model/"+url.PathEscape(model)+"/converse", converseRequest
	}
	name, _ := json.Marshal(model) // it is a string
	return path, fmt.Appendf(nil, format, name, toolPrompt, toolSchema)
}

// probeModel has a model make a tool call, which is counted as a task's would be.
func (p prober) probeModel(ctx context.Context, to plan.Endpoint) (string, error) {
	model, fix := cmp.Or(p.hint, cheapModels[p.Provider]), fmt.Sprintf("name a model with --probe %s=MODEL", p.Name)
	if model == "" {
		return "", uncheckedf("no model is known to ask for a tool call; %s", fix)
	}
	path, body := p.toolRequest(model)
	if _, marked := p.ApprovalFor([]string{http.MethodPost}, path); marked || !p.Request(to, http.MethodPost, path).Allow {
		return "", uncheckedf("POST %s, which would ask for a tool call, needs approval or is outside its paths", path)
	}
	got, err := p.send(ctx, to, http.MethodPost, path, body)
	if err != nil {
		return "", err
	}
	answer := fmt.Sprintf("%s %.300q", got, usage.ErrorIn(got.body).Message)
	switch outage := usage.OutageOf(got.status, got.body); {
	case outage != usage.NoOutage:
		return "", fmt.Errorf("it is %s: %s", outage, answer)
	case got.status == http.StatusTooManyRequests:
		return "", uncheckedf("%s limits its rate: %s; try again", to, answer)
	case got.status == http.StatusNotFound && p.hint == "":
		return "", uncheckedf("%s has no model %s: %s; %s", to, model, answer, fix)
	case got.status/100 != 2:
		return "", fmt.Errorf("the request to %s was answered with %s", model, answer)
	}
	meter := usage.NewMeter(got.header)
	_, _ = meter.Write(got.body) // it never fails
	meter.End()
	used := meter.Usage()
	if used.ToolCalls == 0 {
		return "", fmt.Errorf("%s answered, but made no tool call, so an agent could not work with it", model)
	}
	return fmt.Sprintf("accepted it, and %s made a tool call, for %d tokens", model, used.Tokens()), nil
}
