package usage

import (
	"net/url"
	"regexp"
)

// A Kind says how the requests to an endpoint spend tokens.
type Kind int

// The kinds.
const (
	// Generation reads and writes tokens. An endpoint that is not known is taken for this.
	Generation Kind = iota
	// Embedding only reads them.
	Embedding
	// Batch lists generations, whose usage no reply reports.
	Batch
	// Free uses none, as when it counts them.
	Free
	// Poll uses none, but may repeat the usage of a background response.
	Poll
	// Unbounded starts work that is not described in the request, and whose usage no reply reports.
	Unbounded
)

// An Endpoint is what the path of a POST, or of a WebSocket, says about it.
type Endpoint struct {
	Kind Kind
	// Model is set if the path names one.
	Model string
	// Responses is set for OpenAI's Responses API.
	Responses bool
	// Completions is set for its Chat Completions and Completions.
	Completions bool
	// Turns is set if a WebSocket to it is of a kind whose responses can be counted.
	Turns bool
	// Choices is set if it takes only JSON, in which a request may ask for several replies.
	Choices bool
	// limits are the paths of the settings that bound the output. Only those that the
	// endpoint obeys may be here, or a request could show us one that it ignores.
	limits []string
}

var (
	modelInPath = regexp.MustCompile(`/models/([^/:]+):\w+$|^/model/(.+)/[\w-]+$`)
	completions = regexp.MustCompile(`/completions$`)
	responses   = regexp.MustCompile(`/responses$`)
	sockets     = regexp.MustCompile(`^[\w/-]*/(responses|realtime|[\w.]+[./]BidiGenerateContent)$`)
	choices     = regexp.MustCompile(`(/completions|:generateContent|:streamGenerateContent)$`)
	chatLimits  = []string{".max_tokens", ".max_completion_tokens"}
)

// endpoints are tried in order. A path with a dot segment or a parameter matches none that is cheap.
var endpoints = []struct {
	path   *regexp.Regexp
	kind   Kind
	limits []string
}{
	{regexp.MustCompile(`^[\w/-]*/responses/[\w-]+/cancel$`), Poll, nil},
	{regexp.MustCompile(`^[\w/-]*/(count_tokens|input_tokens|moderations|files|uploads(/[\w/-]+)?|cancel|models/[\w.-]+:countTokens)$|^/model/[^;]+/count-tokens$`), Free, nil},
	{regexp.MustCompile(`^[\w/-]*/(embeddings|models/[\w.-]+:(embedContent|batchEmbedContents))$`), Embedding, nil},
	{regexp.MustCompile(`^[\w/-]*/messages/batches$`), Batch, nil},
	{regexp.MustCompile(`(?i)batch(es|Generate|Embed)|fine_tuning|tunedModels/?$|async-invoke|bidirectional|predictLongRunning|` +
		`/(runs?|sessions|transcription_sessions|deployments/?$|dreams|automations|calls|client_secrets|auth_tokens)(/|;|$)`), Unbounded, nil},
	{responses, Generation, []string{".max_output_tokens"}},
	{regexp.MustCompile(`/realtime$`), Generation, []string{".response.max_output_tokens"}},
	{regexp.MustCompile(`/messages$`), Generation, []string{".max_tokens"}},
	{regexp.MustCompile(`[gG]enerateContent$|/interactions$`), Generation, []string{
		".generationConfig.maxOutputTokens", ".generationConfig.max_output_tokens", ".generation_config.maxOutputTokens", ".generation_config.max_output_tokens",
	}},
	{regexp.MustCompile(`/converse(-stream)?$`), Generation, []string{".inferenceConfig.maxTokens"}},
	{regexp.MustCompile(`/invoke(-with-response-stream)?$`), Generation, append([]string{".inferenceConfig.maxTokens", ".max_gen_len"}, chatLimits...)},
}

// EndpointAt returns the endpoint at a path, which is escaped.
func EndpointAt(escapedPath string) Endpoint {
	path, _ := url.PathUnescape(escapedPath) // the server has parsed it
	e := Endpoint{Responses: responses.MatchString(path), Completions: completions.MatchString(path), Turns: sockets.MatchString(path), limits: chatLimits}
	e.Choices = choices.MatchString(path)
	if match := modelInPath.FindStringSubmatch(path); match != nil {
		e.Model = match[1] + match[2]
	}
	for _, known := range endpoints {
		if known.path.MatchString(path) {
			e.Kind, e.limits = known.kind, known.limits
			break
		}
	}
	return e
}

// WithModel returns an escaped path with another model in it, if it has one.
func WithModel(escapedPath, model string) string {
	at := modelInPath.FindStringSubmatchIndex(escapedPath)
	if at == nil {
		return escapedPath
	}
	start, end := max(at[2], at[4]), max(at[3], at[5]) // of whichever group matched
	return escapedPath[:start] + url.PathEscape(model) + escapedPath[end:]
}
