package usage

import "bytes"

const (
	// maxDepth is how many containers deep values are looked at.
	maxDepth = 16
	// maxKept is how much of a key or a value is kept.
	maxKept = 128
)

// A scanner reports the scalars in a stream of JSON objects as it is written, in
// constant memory. (A json.Decoder holds each string whole, and one can be an
// image.) It skips what is between the objects, such as the framing of server-sent
// events, and does not validate.
type scanner struct {
	// scalar gets the keys that lead to a value, joined by dots and without array
	// indexes, and the start of the value, with escapes unresolved.
	scalar func(path, value []byte)
	// closed gets the path of each object that ends, which is empty for an outermost one.
	closed func(path []byte)
	// escapedKey, if it is set, gets the path of an object with an escape in a key, which may misspell a path.
	escapedKey func(path []byte)

	depth int
	open  [maxDepth]container
	path  []byte

	text              []byte
	length            int // of the whole key or scalar, of which text is the start
	inString, escaped bool
	wantKey           bool

	offset  int    // of the byte that is being read
	literal int    // the offset of the latest scalar, or zero if that is a string
	quotes  [2]int // the offsets of those around the latest string
	last    byte   // the byte before this one, leaving out white space and the insides of strings
}

type container struct {
	object bool
	path   int // the length of the path that leads to it
}

func (s *scanner) write(p []byte) {
	for len(p) > 0 {
		rest := p[1:]
		if s.inString {
			rest = s.readString(p)
		} else {
			s.step(p[0])
		}
		s.offset += len(p) - len(rest)
		p = rest
	}
}

// readString takes the part of p that is in the current string, and returns the rest.
func (s *scanner) readString(p []byte) []byte {
	if s.escaped {
		s.escaped = false
		if s.wantKey && s.escapedKey != nil && s.depth <= maxDepth {
			s.escapedKey(s.path[:s.open[s.depth-1].path])
		}
		s.keep(p[:1])
		return p[1:]
	}
	i := bytes.IndexAny(p, `"\`)
	if i < 0 {
		s.keep(p)
		return nil
	}
	s.keep(p[:i])
	s.escaped = p[i] == '\\'
	if !s.escaped {
		s.inString, s.quotes[1] = false, s.offset+i
		s.flush()
	}
	return p[i+1:]
}

func (s *scanner) step(c byte) {
	if s.depth == 0 && c != '{' {
		return
	}
	switch c {
	case '"':
		s.inString, s.literal, s.quotes[0] = true, 0, s.offset
	case '{', '[':
		if s.depth < maxDepth {
			s.open[s.depth] = container{c == '{', len(s.path)}
		}
		s.depth++
		s.wantKey = c == '{'
	case '}', ']':
		s.flush()
		s.depth--
		if s.depth < maxDepth {
			s.path = s.path[:s.open[s.depth].path]
			if s.open[s.depth].object {
				s.closed(s.path)
			}
		}
	case ',':
		s.flush()
		s.wantKey = s.depth <= maxDepth && s.open[s.depth-1].object
	case ':':
		s.wantKey = false
	case ' ', '\t', '\r', '\n':
		return
	default:
		if s.length == 0 {
			s.literal = s.offset
		}
		s.keep([]byte{c})
	}
	s.last = c
}

func (s *scanner) keep(p []byte) {
	s.length += len(p)
	s.text = append(s.text, p[:min(len(p), maxKept-len(s.text))]...)
}

// flush hands over the key or scalar that has been read, if one has.
func (s *scanner) flush() {
	switch {
	case s.depth > maxDepth:
	case s.wantKey:
		s.path = append(append(s.path[:s.open[s.depth-1].path], '.'), s.text...)
	case len(s.text) > 0:
		s.scalar(s.path, s.text)
	}
	s.text, s.length = s.text[:0], 0
}
