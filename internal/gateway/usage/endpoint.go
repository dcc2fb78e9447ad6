package usage

import (
	"net/url"
	"regexp"
	"sync"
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

// A pattern is compiled on first use, since every paddock command links this package.
type pattern func() *regexp.Regexp

func lazy(expression string) pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

func (p pattern) matches(text string) bool { return p().MatchString(text) }

var (
	modelInPath = lazy(`/models/([^/:]+):\w+$|^/model/(.+)/[\w-]+$`)
	completions = lazy(`/completions$`)
	responses   = lazy(`/responses$`)
	sockets     = lazy(`^[\w/-]*/(responses|realtime|[\w.]+[./]BidiGenerateContent)$`)
	choices     = lazy(`(/completions|:generateContent|:streamGenerateContent)$`)
	chatLimits  = []string{".max_tokens", ".max_completion_tokens"}
)

// endpoints are tried in order. A path with a dot segment or a parameter matches none that is cheap.
var endpoints = []struct {
	path   pattern
	kind   Kind
	limits []string
}{
	{lazy(`^[\w/-]*/responses/[\w-]+/cancel$`), Poll, nil},
	{lazy(`^[\w/-]*/(count_tokens|input_tokens|moderations|files|uploads(/[\w/-]+)?|cancel|models/[\w.-]+:countTokens)$|^/model/[^;]+/count-tokens$`), Free, nil},
	{lazy(`^[\w/-]*/(embeddings|models/[\w.-]+:(embedContent|batchEmbedContents))$`), Embedding, nil},
	{lazy(`^[\w/-]*/messages/batches$`), Batch, nil},
	{lazy(`(?i)batch(es|Generate|Embed)|fine_tuning|tunedModels/?$|async-invoke|bidirectional|predictLongRunning|` +
		`/(runs?|sessions|transcription_sessions|deployments/?$|dreams|automations|calls|client_secrets|auth_tokens)(/|;|$)`), Unbounded, nil},
	{responses, Generation, []string{".max_output_tokens"}},
	{lazy(`/realtime$`), Generation, []string{".response.max_output_tokens"}},
	{lazy(`/messages$`), Generation, []string{".max_tokens"}},
	{lazy(`[gG]enerateContent$|/interactions$`), Generation, []string{
		".generationConfig.maxOutputTokens", ".generationConfig.max_output_tokens", ".generation_config.maxOutputTokens", ".generation_config.max_output_tokens",
	}},
	{lazy(`/converse(-stream)?$`), Generation, []string{".inferenceConfig.maxTokens"}},
	{lazy(`/invoke(-with-response-stream)?$`), Generation, append([]string{".inferenceConfig.maxTokens", ".max_gen_len"}, chatLimits...)},
}

// EndpointAt returns the endpoint at a path, which is escaped.
func EndpointAt(escapedPath string) Endpoint {
	path, _ := url.PathUnescape(escapedPath) // the server has parsed it
	e := Endpoint{Responses: responses.matches(path), Completions: completions.matches(path), Turns: sockets.matches(path), limits: chatLimits}
	e.Choices = choices.matches(path)
	if match := modelInPath().FindStringSubmatch(path); match != nil {
		e.Model = match[1] + match[2]
	}
	for _, known := range endpoints {
		if known.path.matches(path) {
			e.Kind, e.limits = known.kind, known.limits
			break
		}
	}
	return e
}

// WithModel returns an escaped path with another model in it, if it has one.
func WithModel(escapedPath, model string) string {
	at := modelInPath().FindStringSubmatchIndex(escapedPath)
	if at == nil {
		return escapedPath
	}
	start, end := max(at[2], at[4]), max(at[3], at[5]) // of whichever group matched
	return escapedPath[:start] + url.PathEscape(model) + escapedPath[end:]
}
