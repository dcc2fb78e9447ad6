package usage

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

// What is reserved for the parts of a request that its size does not show. No token is shorter
// than a byte, so the size bounds the rest.
const (
	// framingTokens is for what a provider adds to a prompt, as to describe tools.
	framingTokens = 1 << 10
	// imageTokens is for one image, which may be small in bytes.
	imageTokens = 48 << 10
	// ContextTokens is a whole context window, for a request that draws on what is not in it.
	ContextTokens = 1 << 20
	// OutputTokens is the longest reply, for a request that sets no limit.
	OutputTokens = 128 << 10
)

// A Request reads the body of a request to a model, or one message of a WebSocket, which is
// written to it.
type Request struct {
	// Type is that of a message, and Lane its stream_id.
	Type, Lane string
	Model      string
	// Previous is the ID of the response that it continues.
	Previous string
	// These say which settings it has.
	Stream, StreamOptions, Background bool

	endpoint  Endpoint
	scanner   scanner
	size      int
	objects   int
	opaque    bool // it is not one JSON object
	misspelt  bool // a key that may be a setting has an escape
	disguised bool // so has one that may say how many replies it wants
	usage     usageOption
	modelAt   [2]int // the offsets of the quotes around Model
	outside   bool   // it draws on what is not in it
	images    int
	// imageBytes is how much of the size is the content of images, which is not read as text.
	imageBytes int
	inline     struct { // Gemini's file that is being read
		size    int
		isImage bool
	}

	limit            int // on each reply; zero if it has none
	choices, prompts int
	batched          int // the requests of a batch, whose limits are added up
}

// NewRequest returns a request to the endpoint that has read nothing.
func NewRequest(endpoint Endpoint) *Request {
	r := &Request{endpoint: endpoint}
	r.scanner.scalar, r.scanner.closed = r.observe, r.observeEnd
	r.scanner.escapedKey = func(parent []byte) {
		r.misspelt = r.misspelt || !isOwnData(string(parent)+".")
		r.disguised = r.disguised || slices.Contains([]string{"", ".generationConfig", ".generation_config"}, string(parent))
	}
	return r
}

// Write never fails.
func (r *Request) Write(p []byte) (int, error) {
	if r.size == 0 && len(p) > 0 {
		r.opaque = !bytes.HasPrefix(bytes.TrimLeft(p, " \t\r\n"), []byte("{"))
	}
	r.size += len(p)
	r.scanner.write(p)
	return len(p), nil
}

// Size returns how many bytes were written.
func (r *Request) Size() int { return r.size }

// Rename returns the edit that makes the request name another model, which must need no escapes.
// It changes nothing unless the request names one in a string.
func (r *Request) Rename(model string) Edit {
	if r.modelAt == [2]int{} {
		return Edit{}
	}
	return Edit{At: r.modelAt[0] + 1, Length: r.modelAt[1] - r.modelAt[0] - 1, Text: model}
}

// Readable reports whether what was written is one JSON object, all of whose keys were understood.
func (r *Request) Readable() bool { return r.isObject() && !r.misspelt }

func (r *Request) isObject() bool { return !r.opaque && r.objects == 1 && r.scanner.depth == 0 }

// HidesChoices reports whether the request may ask for more replies than [Request.Bound] allows for.
func (r *Request) HidesChoices() bool {
	return r.endpoint.Choices && r.size > 0 && (!r.isObject() || r.disguised)
}

// references end the paths of values that bring in content from elsewhere, or in a denser form than text.
var references = []string{
	".file_id", ".file_url", ".file_data", ".fileUri", ".file_uri", ".uri", ".document.name", ".video.format",
	".cachedContent", ".cached_content", ".conversation", ".conversation.id", ".prompt.id", ".previous_interaction_id",
	".container", ".container.id", ".mcp_servers.url", ".plugins.id", ".fallbacks", ".fallbacks.model", ".agent", ".preset",
	".context_management.type",
}

// clientTools begin the types of the tools that the client runs. The provider runs any other, and reads its results.
var clientTools = []string{"function", "custom", "namespace", "local_shell", "apply_patch", "bash_", "text_editor_", "computer", "memory_"}

// ownData are in the paths of what a client's tools declare, take and return. The provider reads that as text, whatever its keys are.
var ownData = []string{
	".tools.input_schema.", ".tools.parameters.", ".tools.function.parameters.", ".functionDeclarations.", ".function_declarations.", ".toolSpec.inputSchema.",
	".messages.content.input.", ".toolUse.input.", ".functionCall.args.", ".functionResponse.response.", ".toolResult.content.json.",
}

// imageContents are the paths of the images that a request holds, in Anthropic's, OpenAI's and Bedrock's formats.
var imageContents = []string{
	".messages.content.source.data", ".messages.content.content.source.data",
	".messages.content.image_url.url", ".input.content.image_url", ".input.output.image_url",
	".messages.content.image.source.bytes", ".messages.content.toolResult.content.image.source.bytes",
}

// inlineFiles are the paths of the files that a request to Gemini holds, of which only some are images.
var inlineFiles = []string{".contents.parts.inlineData", ".contents.parts.inline_data"}

func isOwnData(path string) bool {
	return slices.ContainsFunc(ownData, func(part string) bool { return strings.Contains(path, part) })
}

func (r *Request) observe(rawPath, rawValue []byte) {
	path, value := string(rawPath), string(rawValue)
	r.usage.observe(path, value, &r.scanner)
	if r.endpoint.Kind == Batch {
		path = strings.TrimPrefix(path, ".requests.params")
	}
	switch {
	case r.endpoint.Kind == Batch && path == ".max_tokens":
		r.limit = summary.ClampTokens(r.limit + positiveOr(value, OutputTokens))
	case slices.Contains(r.endpoint.limits, path):
		r.limit = max(r.limit, positiveOr(value, OutputTokens))
	case value == "null", isOwnData(path):
	case slices.Contains(imageContents, path):
		r.imageBytes += r.scanner.length
	case slices.Contains(inlineFiles, strings.TrimSuffix(path, ".data")):
		r.inline.size = r.scanner.length
	case slices.ContainsFunc(references, func(end string) bool { return strings.HasSuffix(path, end) }):
		r.outside = true
	case strings.HasSuffix(path, ".tools.type"):
		r.outside = r.outside || !slices.ContainsFunc(clientTools, func(start string) bool { return strings.HasPrefix(value, start) })
	case path != ".type" && strings.HasSuffix(path, ".type"):
		r.observePart(value)
	case strings.HasSuffix(path, ".mimeType"), strings.HasSuffix(path, ".mime_type"), strings.HasSuffix(path, ".image.format"):
		r.images++
		r.inline.isImage = strings.HasPrefix(value, "image/")
		r.outside = r.outside || strings.Contains(value, "/") && !strings.HasPrefix(value, "image/") && !strings.HasPrefix(value, "audio/")
	default:
		r.observeSetting(path, value)
	}
}

func (r *Request) observePart(kind string) {
	switch {
	case kind == "image", kind == "input_image", kind == "image_url":
		r.images++
	case kind == "document", kind == "item_reference", kind == "video_url", strings.HasPrefix(kind, "compact_"):
		r.outside = true
	}
}

func (r *Request) observeSetting(path, value string) {
	switch path {
	case ".type":
		r.opaque = r.opaque || r.Type != "" // a server may take either
		r.Type = value
	case ".stream_id":
		r.Lane = value
	case ".model", ".setup.model":
		r.Model, r.modelAt = strings.TrimPrefix(value, "models/"), [2]int{}
		if r.scanner.literal == 0 {
			r.modelAt = r.scanner.quotes
		}
		r.outside = r.outside || strings.HasSuffix(value, ":online")
	case ".previous_response_id":
		r.outside = r.outside || r.Previous != ""
		r.Previous = value
	case ".stream":
		r.Stream = value == "true"
	case ".background":
		r.Background = value == "true"
	case ".prompt":
		r.prompts++
	case ".n", ".best_of", ".generationConfig.candidateCount", ".generationConfig.candidate_count",
		".generation_config.candidateCount", ".generation_config.candidate_count":
		const most = 128 // OpenAI's
		r.choices = max(r.choices, min(positiveOr(value, most), most))
	}
}

func (r *Request) observeEnd(path []byte) {
	r.usage.observeEnd(string(path), &r.scanner)
	switch name, isTool := strings.CutPrefix(string(path), ".tools."); {
	case len(path) == 0:
		r.objects++
	case slices.Contains(inlineFiles, string(path)):
		if r.inline.isImage {
			r.imageBytes += r.inline.size
		}
		r.inline.size, r.inline.isImage = 0, false
	case string(path) == ".requests":
		r.batched++
	case string(path) == ".stream_options":
		r.StreamOptions = true
	case string(path) == ".web_search_options":
		r.outside = true
	case isTool: // Gemini's own tools are objects, which may be empty
		for _, start := range []string{"google", "url", "code", "fileSearch", "file_search", "retrieval", "mcp"} {
			r.outside = r.outside || strings.HasPrefix(name, start)
		}
	}
}

func positiveOr(text string, otherwise int) int {
	if n, err := strconv.Atoi(text); err == nil && n > 0 {
		return summary.ClampTokens(n)
	}
	return otherwise
}

// Bound returns the most that the request can use, given the tokens of the conversation that it
// continues. Size is its length, if that is known and it was not written.
func (r *Request) Bound(size, conversation int) summary.ModelUsage {
	bound := summary.ModelUsage{Model: cmp.Or(r.endpoint.Model, r.Model)}
	if r.endpoint.Kind == Free || r.endpoint.Kind == Poll {
		return bound
	}
	hidden, output := min(conversation+r.images*imageTokens, max(conversation, ContextTokens)), cmp.Or(r.limit, OutputTokens)
	if r.outside || !r.Readable() {
		hidden = max(hidden, ContextTokens)
	}
	if !r.Readable() {
		output = max(output, OutputTokens)
	}
	requests := 1
	switch r.endpoint.Kind {
	case Embedding:
		output = 0
	case Batch:
		requests = max(r.batched, 1)
	default:
		output = summary.ClampTokens(output*max(r.choices, 1)) * min(max(r.prompts, 1), 1<<20)
	}
	bound.InputTokens = summary.ClampTokens(max(size, r.size) - r.imageBytes + requests*(framingTokens+hidden))
	bound.OutputTokens = summary.ClampTokens(output)
	return bound
}

// Unbounded reports whether nothing limits what the request can use.
func (r *Request) Unbounded() bool {
	return r.endpoint.Kind == Unbounded || r.endpoint.Kind == Batch && !r.Readable()
}
