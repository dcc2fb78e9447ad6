package batch

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
)

// maxProblems is how many bad lines are named before reading stops.
const maxProblems = 20

// A hash stands in for text that would take too much memory to keep.
type hash [12]byte

func hashOf(data []byte) hash {
	sum := sha256.Sum256(data)
	return hash(sum[:])
}

func (h hash) String() string { return hex.EncodeToString(h[:]) }

// Tasks are a task file that has been read and checked. They are copied to an
// unlinked temporary file, so the original may be a pipe, may change, and may be of any size.
type Tasks struct {
	spool *os.File
	// file is the original's path, if it has one.
	file  string
	index []indexEntry
	byID  map[hash]int32
	// baselines lists the tasks of each image or snapshot, in the file's order.
	baselines [][]int32

	// Extras names the first few of the file's fields or columns that no task has.
	Extras []string
}

type indexEntry struct {
	offset     int64
	size, line int32
}

// ReadTasks reads a file of JSON Lines or CSV. Check may amend a task or refuse it.
// The error names each bad line.
func ReadTasks(name string, r io.Reader, check func(*trial.Task) error) (*Tasks, error) {
	w, err := newTaskWriter()
	if err != nil {
		return nil, err
	}
	t := w.Tasks
	if original, ok := r.(*os.File); ok {
		path, _ := filepath.Abs(original.Name())
		t.file, _ = filepath.EvalSymlinks(path) // a pipe has none
	}
	w.check = check

	var problems []error
	for row := range rows(r) {
		err := w.add(row)
		if err == nil {
			continue
		}
		if len(problems) == maxProblems {
			problems = append(problems, errors.New("and more"))
			break
		}
		problems = append(problems, fmt.Errorf("%s:%d: %w", name, row.line, err))
	}
	if t.Len() == 0 && problems == nil {
		problems = append(problems, fmt.Errorf("%s has no tasks", name))
	}
	if err := errors.Join(append(problems, w.out.Flush())...); err != nil {
		_ = t.Close()
		return nil, err
	}
	return t, nil
}

// NewTasks returns tasks that come from no file. Their IDs must differ.
func NewTasks(tasks []trial.Task) (*Tasks, error) {
	w, err := newTaskWriter()
	if err != nil {
		return nil, err
	}
	for _, task := range tasks {
		err = errors.Join(err, w.write(task, 0))
	}
	if err := errors.Join(err, w.out.Flush()); err != nil {
		_ = w.Close()
		return nil, err
	}
	return w.Tasks, nil
}

// A taskWriter adds rows to Tasks. Its state is not needed once the file is read.
type taskWriter struct {
	*Tasks
	out        *bufio.Writer
	size       int64
	check      func(*trial.Task) error
	byBaseline map[hash]int
}

func newTaskWriter() (*taskWriter, error) {
	spool, err := os.CreateTemp("", "paddock-tasks-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(spool.Name())
	return &taskWriter{Tasks: &Tasks{spool: spool, byID: map[hash]int32{}}, out: bufio.NewWriter(spool), byBaseline: map[hash]int{}}, nil
}

func (w *taskWriter) add(r row) error {
	if r.err != nil {
		return r.err
	}
	task, extras, err := parseTask(r.fields)
	if err != nil {
		return err
	}
	for _, name := range extras {
		if len(w.Extras) < maxProblems && !slices.Contains(w.Extras, name) {
			w.Extras = append(w.Extras, name)
		}
	}
	if first, taken := w.find(task.ID); taken {
		return fmt.Errorf("the id %q is that of line %d too", task.ID, w.index[first].line)
	}
	if err := w.check(&task); err != nil {
		return err
	}
	return w.write(task, r.line)
}

func (w *taskWriter) write(task trial.Task, line int) error {
	data := encode(task)
	if len(data) > int(maxTask) {
		return errTooLong
	}
	_, _ = w.out.Write(data) // Flush reports any error

	baseline := hashOf([]byte(task.Image + "\x00" + task.Snapshot))
	group, known := w.byBaseline[baseline]
	if !known {
		group = len(w.baselines)
		w.byBaseline[baseline] = group
		w.baselines = append(w.baselines, nil)
	}
	i := int32(w.Len())
	w.baselines[group] = append(w.baselines[group], i)
	w.byID[hashOf([]byte(task.ID))] = i
	w.index = append(w.index, indexEntry{w.size, int32(len(data)), int32(line)})
	w.size += int64(len(data))
	return nil
}

// encode returns a line of JSON, for plain data.
func encode(v any) []byte {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		panic(err) // only a type or a number that JSON lacks fails
	}
	return line.Bytes()
}

// Len returns the number of tasks.
func (t *Tasks) Len() int { return len(t.index) }

// Get returns the i'th task, counting from 0.
func (t *Tasks) Get(i int) (task trial.Task, err error) {
	data := make([]byte, t.index[i].size)
	if _, err := t.spool.ReadAt(data, t.index[i].offset); err != nil {
		return task, fmt.Errorf("read the tasks back: %w", err)
	}
	task.File = t.file
	err = json.Unmarshal(data, &task)
	return task, err
}

func (t *Tasks) find(id string) (i int, ok bool) {
	n, ok := t.byID[hashOf([]byte(id))]
	return int(n), ok
}

// Close frees the tasks' file.
func (t *Tasks) Close() error { return t.spool.Close() }
