package gateway

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// maxSecrets is how many secrets are remembered, rotated ones among them.
const maxSecrets = 64

// A secretSet holds the secrets that were sent most recently.
type secretSet struct {
	mu     sync.Mutex
	recent scrubber // oldest first; replaced, never changed
}

func (s *secretSet) add(secret string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if secret == "" {
		return
	}
	recent := slices.DeleteFunc(slices.Clone(s.recent), func(b []byte) bool { return string(b) == secret })
	recent = append(recent, []byte(secret))
	s.recent = recent[max(0, len(recent)-maxSecrets):]
}

func (s *secretSet) scrubber() scrubber {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.recent
}

// A scrubber overwrites the secrets that it lists with asterisks. Lengths do not
// change, so Content-Length and the framing inside a body stay true.
type scrubber [][]byte

func (s scrubber) mask(data []byte) {
	// Find all before masking any, in case one secret contains another.
	var found [][]byte
	for _, secret := range s {
		for rest := data; ; {
			i := bytes.Index(rest, secret)
			if i < 0 {
				break
			}
			found, rest = append(found, rest[i:i+len(secret)]), rest[i+len(secret):]
		}
	}
	for _, match := range found {
		for i := range match {
			match[i] = '*'
		}
	}
}

func (s scrubber) header(h http.Header) {
	for name, values := range h {
		// Names arrive with their case changed.
		if slices.ContainsFunc(s, func(secret []byte) bool {
			return bytes.Contains(bytes.ToLower([]byte(name)), bytes.ToLower(secret))
		}) {
			delete(h, name)
		}
		for i, value := range values {
			masked := []byte(value)
			s.mask(masked)
			values[i] = string(masked)
		}
	}
}

// askForPlainReply narrows a request's offers to those that can be scrubbed.
func askForPlainReply(h http.Header) {
	h.Del("Sec-WebSocket-Extensions")
	for _, name := range []string{"Accept-Encoding", "Grpc-Accept-Encoding", "Connect-Accept-Encoding"} {
		switch offer := h.Get(name); {
		case name == "Accept-Encoding" && strings.Contains(offer, "gzip"):
			h.Set(name, "gzip")
		case offer != "":
			h.Set(name, "identity")
		}
	}
}

// scrubResponse makes res free of secrets, except for the trailers still to come. It
// fails if res is encoded in a way that could hide one.
func scrubResponse(res *http.Response, secrets *secretSet) error {
	secrets.scrubber().header(res.Header)
	secrets.scrubber().header(res.Trailer)
	res.Status = "" // its text is the upstream's, and could hold a secret
	for _, name := range []string{"Sec-WebSocket-Extensions", "Grpc-Encoding", "Connect-Content-Encoding"} {
		if coding := codingOf(res.Header, name); coding != "" {
			return errUnscrubbable(name, coding)
		}
	}
	if res.StatusCode == http.StatusSwitchingProtocols {
		conn, ok := res.Body.(io.ReadWriteCloser)
		if !ok || upgradeOf(res.Header) != "websocket" {
			return errUnscrubbable("Upgrade", res.Header.Get("Upgrade"))
		}
		res.Body = scrubWebSocket(conn, secrets)
		return nil
	}
	if res.ContentLength == 0 || res.Request.Method == http.MethodHead ||
		res.StatusCode == http.StatusNoContent || res.StatusCode == http.StatusNotModified {
		return nil
	}

	body := &scrubbedBody{Closer: res.Body, source: res.Body, window: window{secrets: secrets}, holdBack: scrubber.secretPrefixLen}
	if res.ContentLength > 0 {
		body.holdBack = scrubber.lineTailLen
	}
	if strings.HasPrefix(res.Header.Get("Content-Type"), "application/grpc") {
		body.messages = new(grpcMessages)
	}
	if coding := codingOf(res.Header, "Content-Encoding"); coding != "" {
		open, ok := decoders[strings.ToLower(coding)]
		if !ok {
			return errUnscrubbable("Content-Encoding", coding)
		}
		body.source = &decodedBody{encoded: res.Body, open: open}
		res.Header.Del("Content-Encoding")
		res.Header.Del("Content-Length")
		res.ContentLength = -1
	}
	res.Body = body
	return nil
}

func codingOf(h http.Header, name string) string {
	if coding := strings.Join(h.Values(name), ", "); !strings.EqualFold(coding, "identity") {
		return coding
	}
	return ""
}

func errUnscrubbable(header, value string) error {
	return fmt.Errorf("its reply was withheld, because %s %.64q could hide the credential; turn that off in the client or the server", header, value)
}

var decoders = map[string]func(io.Reader) (io.Reader, error){
	"gzip":    func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"x-gzip":  func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"deflate": func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) },
}

// A decodedBody opens its decoder at the first read. That waits for data, and the
// reply's header must not.
type decodedBody struct {
	encoded, decoded io.Reader
	open             func(io.Reader) (io.Reader, error)
}

func (b *decodedBody) Read(p []byte) (int, error) {
	if b.decoded == nil {
		decoded, err := b.open(b.encoded)
		if err != nil {
			return 0, err
		}
		b.decoded = decoded
	}
	n, err := b.decoded.Read(p)
	if errors.Is(err, io.EOF) {
		_, _ = io.CopyN(io.Discard, b.encoded, 1) // reach the trailers
	}
	return n, err
}
