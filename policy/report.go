package policy

import (
	"fmt"
	"iter"
	"slices"
)

// maxListLength bounds the entries in one list, and the blocks of one kind.
const maxListLength = 1024

// A report collects problems, so that the user hears of all of them at once.
// It stands at one place in the configuration; field and each descend from
// there, and every descendant adds to the same collection.
type report struct {
	problems *Problems
	path     []Step
	value    string
}

func newReport() report { return report{problems: new(Problems)} }

func (r report) field(name string) report {
	return report{problems: r.problems, path: append(slices.Clip(r.path), Step{name, -1})}
}

// about notes what the user wrote at this place.
func (r report) about(value string) report {
	r.value = value
	return r
}

// each yields the elements of the list at r, each with its own place.
func each[T any](r report, items []T) iter.Seq2[report, T] {
	return func(yield func(report, T) bool) {
		if len(items) > maxListLength {
			r.addf("%d entries are more than the limit of %d", len(items), maxListLength)
			return
		}
		for i, item := range items {
			path := slices.Clone(r.path)
			path[len(path)-1].Index = i
			text, _ := any(item).(string)
			if !yield(report{r.problems, path, text}, item) {
				return
			}
		}
	}
}

func (r report) addf(format string, args ...any) {
	*r.problems = append(*r.problems, Problem{r.path, r.value, fmt.Sprintf(format, args...)})
}

// add records err, unless it is nil.
func (r report) add(err error) {
	if err != nil {
		r.addf("%v", err)
	}
}

// err returns the [Problems], or nil.
func (r report) err() error {
	if len(*r.problems) == 0 {
		return nil
	}
	return *r.problems
}
