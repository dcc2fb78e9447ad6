package record

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
)

// maxLine is more than the largest event that a guest can send comes to.
const maxLine = 8 << 20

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

// Read calls visit for each event of the record at dir, in order, and returns the
// hash of the last line. It stops with an error at the first line that does not
// follow from the one before.
func Read(dir string, visit func(Event)) (head string, err error) {
	path := filepath.Join(dir, AuditFile)
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()

	var c chain
	for line, err := range lines(file) {
		var e Event
		if err == nil {
			err = json.Unmarshal(line, &e)
		}
		switch {
		case err != nil:
			return "", fmt.Errorf("%s:%d: %w", path, c.seq+1, err)
		case e.Seq != c.seq+1:
			return "", fmt.Errorf("%s:%d: this is event %d, so lines were removed, added or reordered", path, c.seq+1, e.Seq)
		case e.Prev != c.head:
			return "", fmt.Errorf("%s:%d: its prev is not the hash of the line before, so one of the two was changed", path, c.seq+1)
		}
		visit(e)
		c = c.next(line)
	}
	return c.head, nil
}

// Verify checks that the audit log at dir is unbroken and is the one that its
// result vouches for. It returns the number of events.
func Verify(dir string) (events uint64, err error) {
	var last Event
	head, err := Read(dir, func(e Event) { last = e })
	if err != nil {
		return 0, err
	}
	result, err := ReadResult(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return 0, fmt.Errorf("%s has no %s: the sandbox is still running, or the file was removed", dir, ResultFile)
	case err != nil:
		return 0, err
	case last.Type != TypeEnd:
		return 0, fmt.Errorf("the log stops at event %d, without its end", last.Seq)
	case head != result.AuditHead:
		return 0, fmt.Errorf("the log's last line is not the one that %s names", ResultFile)
	case last.Outcome != result.Outcome || last.ExitCode == nil || *last.ExitCode != result.ExitCode:
		return 0, fmt.Errorf("the log and %s disagree on how the sandbox ended", ResultFile)
	}
	return last.Seq, nil
}
