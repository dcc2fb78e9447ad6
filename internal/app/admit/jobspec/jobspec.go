// Package jobspec reads Nomad job files with no cluster and no nomad binary, and
// remembers where each setting was written.
//
// An HCL job gives what `nomad job run -output` prints, so defaults are left
// unset and references such as ${NOMAD_JOB_ID} stay text for the node to fill in.
// A JSON job is that output, with or without its "Job" wrapper.
package jobspec

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"

	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
)

const (
	// MaxSize bounds a job, a file of variables, and a file that a job reads.
	MaxSize    = 4 << 20
	maxNesting = 64
)

// A File is a job and the text that it came from.
type File struct {
	Job *api.Job

	source *source
	root   *offsets
}

// Variables give values to an HCL job's variables. Later fields win.
type Variables struct {
	// Environ is searched for NOMAD_VAR_name=value.
	Environ []string
	// Files are the paths of -var-file.
	Files []string
	// Assignments are the name=value of -var.
	Assignments []string
}

// Load reads the job file at path. Mistakes in it are returned as [Errors].
func Load(path string, vars Variables) (*File, error) {
	raw, err := readFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, raw, vars)
}

// Parse is like [Load], given the file's contents. Functions such as file read
// from the directory of name.
func Parse(name string, raw []byte, vars Variables) (*File, error) {
	s, err := newSource(name, raw)
	if err != nil {
		return nil, err
	}
	if s.isJSON() {
		return parseJSON(s)
	}
	return parseHCL(s, vars)
}

// Locate finds a setting, or the nearest block around it that the file has. The
// path holds the names of api.Job's fields, the keys of maps and decimal indexes.
func (f *File) Locate(path []string) Position { return f.source.position(f.root.find(path)) }

// readFile reads just enough of an oversized file for it to be refused.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, MaxSize+1))
}

var errTooLarge = errors.New("larger than the limit of 4MiB")

// A source is the text of one file, as UTF-8 with plain line feeds.
type source struct {
	name string
	text []byte
}

func newSource(name string, raw []byte) (*source, error) {
	if len(raw) > MaxSize {
		return nil, fmt.Errorf("%s: the file is %w", name, errTooLarge)
	}
	text := bytes.ReplaceAll(bom.Decode(raw), []byte("\r\n"), []byte("\n"))
	s := &source{name, append(bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), '\n')}
	for offset := 0; offset < len(s.text); {
		r, n := utf8.DecodeRune(s.text[offset:])
		if r == 0 || r == utf8.RuneError && n == 1 {
			return nil, s.errorAt(offset, "this is not UTF-8 text: save the file as UTF-8")
		}
		offset += n
	}
	return s, nil
}

func (s *source) isJSON() bool {
	text := bytes.TrimSpace(s.text)
	return len(text) > 0 && (text[0] == '{' || text[0] == '[')
}
