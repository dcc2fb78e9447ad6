package record

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxLine is longer than the line for the largest event that a guest can send.
const maxLine = 8 << 20

// Files are the files of one record, wherever they are.
type Files interface {
	// Open returns the content of a file from an offset on. The error is
	// fs.ErrNotExist if the record has no such file.
	Open(name string, offset int64) (io.ReadCloser, error)
}

// PublicDir is in an allocation's directory. It has a copy of each record at
// TASK/ATTEMPT, where Nomad's file API serves it under Nomad's ACLs.
const PublicDir = "paddock-records"

// A Dir is a record on this machine.
type Dir string

// Open implements [Files].
func (d Dir) Open(name string, offset int64) (io.ReadCloser, error) {
	// A record that somebody sent could have a FIFO in it.
	file, err := os.OpenFile(filepath.Join(string(d), name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if _, err := file.Seek(offset, io.SeekStart); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// A Flaw is something in a record that its writer cannot have put there. Any other
// error is a failure to read it.
type Flaw string

func (f Flaw) Error() string { return string(f) }

func flawf(format string, args ...any) error { return Flaw(fmt.Sprintf(format, args...)) }

var errCutOff = errors.New("the line is cut off")

// lines yields each line of r with its newline, valid until the next.
func lines(r io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		scanner := bufio.NewScanner(r)
		scanner.Buffer(nil, maxLine)
		scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
			if i := bytes.IndexByte(data, '\n'); i >= 0 {
				return i + 1, data[:i+1], nil
			}
			if atEOF && len(data) > 0 {
				return 0, nil, errCutOff
			}
			return 0, nil, nil
		})
		for scanner.Scan() {
			if !yield(scanner.Bytes(), nil) {
				return
			}
		}
		if err := scanner.Err(); err != nil {
			yield(nil, err)
		}
	}
}

// A Cursor is a place between two lines of an audit log. The zero value is the start.
type Cursor struct {
	Offset int64  `json:"offset"`
	Seq    uint64 `json:"seq"`
	Head   string `json:"head"` // the hash of the line before

	cutOff bool // part of a line follows
}

// Advance moves over each whole line that the log has by now, and gives it to
// visit, which must copy the line to keep it. It stops before a line for which visit
// fails, and with a [Flaw] before one that does not follow from the last.
func (c *Cursor) Advance(files Files, visit func(e Event, line []byte) error) error {
	log, err := files.Open(AuditFile, c.Offset)
	if err != nil {
		return err
	}
	defer log.Close()

	c.cutOff = false
	for line, err := range lines(log) {
		switch {
		case errors.Is(err, errCutOff):
			c.cutOff = true
			return nil
		case errors.Is(err, bufio.ErrTooLong):
			return c.flaw("the line is over the limit of %d bytes", maxLine)
		case err != nil:
			return fmt.Errorf("read %s: %w", AuditFile, err)
		}
		var e Event
		err = json.Unmarshal(line, &e)
		switch {
		case err != nil:
			return c.flaw("this is not an event: %v", err)
		case e.Seq != c.Seq+1:
			return c.flaw("this is event %d, so lines were removed, added or reordered", e.Seq)
		case e.Prev != c.Head:
			return c.flaw("its prev is not the hash of the line before, so one of the two was changed")
		}
		e.upgrade()
		if err := visit(e, line); err != nil {
			return err
		}
		c.pass(line)
	}
	return nil
}

// pass moves over one line.
func (c *Cursor) pass(line []byte) {
	sum := sha256.Sum256(bytes.TrimSuffix(line, []byte("\n")))
	c.Offset, c.Seq, c.Head = c.Offset+int64(len(line)), c.Seq+1, hex.EncodeToString(sum[:])
}

// flaw returns a [Flaw] that points at the next line.
func (c *Cursor) flaw(format string, args ...any) error {
	return flawf("%s:%d: %s", AuditFile, c.Seq+1, fmt.Sprintf(format, args...))
}

// Read calls visit for each event that the record at dir has by now, in order, and
// returns the hash of the last line. It checks the chain, but not the seal.
func Read(dir string, visit func(Event)) (head string, err error) {
	var c Cursor
	err = c.Advance(Dir(dir), func(e Event, _ []byte) error {
		visit(e)
		return nil
	})
	return c.Head, err
}

// readFile returns one of a record's small files.
func readFile(files Files, name string) ([]byte, error) {
	const limit = 32 << 20
	file, err := files.Open(name, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if len(data) > limit {
		return nil, flawf("%s is over the limit of %d bytes", name, limit)
	}
	return data, err
}

// upgrade completes an event from a log that was written before denials had codes. It
// restores the one code that a reader acts on, from the sentence that such logs have.
func (e *Event) upgrade() {
	if e.Type == TypeNet && e.Verdict == Deny && e.Code == "" && strings.HasPrefix(e.Reason, e.Endpoint()+" is not in the allow list") {
		e.Code = plan.DenyNotAllowed
	}
}
