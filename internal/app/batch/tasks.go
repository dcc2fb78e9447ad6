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

	"github.com/paddock-sandbox/paddock/internal/node/trial"
)

// maxProblems is how many bad lines are named before reading stops.
const maxProblems = 20

// A key stands for text that would take too much memory.
type key [12]byte

func keyOf(data []byte) key {
	sum := sha256.Sum256(data)
	return key(sum[:])
}

func (k key) String() string { return hex.EncodeToString(k[:]) }

// Tasks are a task file that has been read and checked. They are kept in a file
// with no name, so the original may be a pipe, or change, and be of any size.
type Tasks struct {
	spool *os.File
	index []place
	byID  map[key]int32
	// baselines lists the tasks of each image or snapshot, in the file's order.
	baselines [][]int32
}

type place struct {
	offset     int64
	size, line int32
}

// ReadTasks reads a file of JSON Lines or CSV. Check may amend a task or refuse it.
// The error names each bad line.
func ReadTasks(name string, r io.Reader, check func(*trial.Task) error) (*Tasks, error) {
	spool, err := os.CreateTemp("", "paddock-tasks-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(spool.Name())
	t := &Tasks{spool: spool, byID: map[key]int32{}}
	in := intake{Tasks: t, out: bufio.NewWriter(spool), check: check, byBaseline: map[key]int{}}

	var problems []error
	for row := range rows(r) {
		err := in.add(row)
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
	if err := errors.Join(append(problems, in.out.Flush())...); err != nil {
		_ = t.Close()
		return nil, err
	}
	return t, nil
}

// An intake is what only the reading of tasks needs.
type intake struct {
	*Tasks
	out        *bufio.Writer
	size       int64
	check      func(*trial.Task) error
	byBaseline map[key]int
}

func (in *intake) add(r row) error {
	if r.err != nil {
		return r.err
	}
	task, err := parseTask(r.fields)
	if err != nil {
		return err
	}
	if first, taken := in.find(task.ID); taken {
		return fmt.Errorf("the id %q is that of line %d too", task.ID, in.index[first].line)
	}
	if err := in.check(&task); err != nil {
		return err
	}
	data := encode(task)
	if len(data) > int(maxTask) {
		return errTooLong
	}
	_, _ = in.out.Write(data) // Flush has the error

	baseline := keyOf([]byte(task.Image + "\x00" + task.Snapshot))
	if _, known := in.byBaseline[baseline]; !known {
		in.byBaseline[baseline], in.baselines = len(in.baselines), append(in.baselines, nil)
	}
	i, group := int32(in.Len()), &in.baselines[in.byBaseline[baseline]]
	*group, in.byID[keyOf([]byte(task.ID))] = append(*group, i), i
	in.index = append(in.index, place{in.size, int32(len(data)), int32(r.line)})
	in.size += int64(len(data))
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
	err = json.Unmarshal(data, &task)
	return task, err
}

func (t *Tasks) find(id string) (i int, ok bool) {
	n, ok := t.byID[keyOf([]byte(id))]
	return int(n), ok
}

// Close frees the tasks' file.
func (t *Tasks) Close() error { return t.spool.Close() }

// digestOf identifies what a task does, of which its labels are no part.
func digestOf(task trial.Task) string {
	task.Labels = nil
	return keyOf(encode(task)).String()
}
