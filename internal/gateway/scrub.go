package gateway

import (
	"compress/gzip"
	"compress/zlib"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/gateway/mask"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// maxSecrets is how many secrets are remembered, rotated ones among them.
const maxSecrets = 64

// A secretSet holds the secrets that were sent most recently.
type secretSet struct {
	mu     sync.Mutex
	recent []string // oldest first
	known  knownSecrets
}

// knownSecrets are those of a [secretSet] at one time. They never change.
type knownSecrets struct {
	mask.Secrets
	lowerCase []string
}

func (s *secretSet) add(secret string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if secret == "" {
		return
	}
	known := slices.Contains(s.recent, secret)
	s.recent = append(slices.DeleteFunc(s.recent, func(other string) bool { return other == secret }), secret)
	if known {
		return
	}
	s.recent = s.recent[max(0, len(s.recent)-maxSecrets):]
	s.known = knownSecrets{Secrets: mask.New(s.recent...)}
	for _, secret := range s.recent {
		s.known.lowerCase = append(s.known.lowerCase, strings.ToLower(secret))
	}
}

func (s *secretSet) current() knownSecrets {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.known
}

// inName reports whether a secret is in the name of a header, which arrives with its case changed.
func (k knownSecrets) inName(name string) bool {
	return slices.ContainsFunc(k.lowerCase, func(secret string) bool {
		return len(name) >= len(secret) && strings.Contains(strings.ToLower(name), secret) // a name is ASCII
	})
}

// A scrubber masks the secrets in one reply.
type scrubber struct {
	secrets *secretSet // which may grow while the reply lasts
	// found is called for a secret before the workload can read what was around it.
	found func()
	// asked is set if the request's range was widened.
	asked *byteRange
}

// newScrubber returns a scrubber that has the supervisor record the first secret that it finds.
func (s *httpSession) newScrubber() scrubber {
	return scrubber{secrets: &s.secrets, found: sync.OnceFunc(func() { report(context.Background(), s.gateway, proto.OpMasked, s.target) })}
}

func (s scrubber) mask(data []byte) {
	if s.secrets.current().Mask(data) {
		s.found()
	}
}

func (s scrubber) header(h http.Header) {
	secrets := s.secrets.current()
	for name, values := range h {
		_, encoded := secrets.MaskString(name)
		if encoded || secrets.inName(name) {
			s.found()
			delete(h, name)
		}
		for i, value := range values {
			if masked, found := secrets.MaskString(value); found {
				s.found()
				values[i] = masked
			}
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
func scrubResponse(res *http.Response, s scrubber) error {
	s.header(res.Header)
	s.header(res.Trailer)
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
		res.Body = scrubWebSocket(conn, s)
		return nil
	}
	if res.ContentLength == 0 || res.Request.Method == http.MethodHead ||
		res.StatusCode == http.StatusNoContent || res.StatusCode == http.StatusNotModified {
		return nil
	}

	body := &scrubbedBody{Closer: res.Body, source: res.Body, window: window{scrubber: s}, hold: mask.HoldPrefix}
	if res.ContentLength > 0 {
		body.hold = mask.HoldTail
	}
	if strings.HasPrefix(res.Header.Get("Content-Type"), "application/grpc") {
		body.messages = new(grpcMessages)
	}
	res.Body = body
	coding := codingOf(res.Header, "Content-Encoding")
	if isByteRange(res) {
		if s.asked == nil || coding != "" {
			return errUnscrubbableRange
		}
		return s.asked.narrow(res)
	}
	if coding != "" {
		open, ok := decoders[strings.ToLower(coding)]
		if !ok {
			return errUnscrubbable("Content-Encoding", coding)
		}
		body.source = &decodedBody{encoded: body.source, open: open}
		res.Header.Del("Content-Encoding")
		res.Header.Del("Content-Length")
		res.ContentLength = -1
	}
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
