package policy

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
)

const (
	maxListLength = 1024 // entries in one list, or blocks of one kind
	maxProblems   = 50   // shown in one error
	maxQuoted     = 200  // bytes of the user's text repeated in a message
	maxListed     = 12   // alternatives offered in a message
)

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

// add records err, if there is one, and reports whether there was.
func (r report) add(err error) bool {
	if err != nil {
		r.addf("%v", err)
	}
	return err != nil
}

// err returns the [Problems], or nil.
func (r report) err() error {
	if len(*r.problems) == 0 {
		return nil
	}
	return *r.problems
}

func join(errs []error) error {
	if more := len(errs) - maxProblems; more > 0 {
		errs = append(errs[:maxProblems], fmt.Errorf("and %d more problems", more))
	}
	return errors.Join(errs...)
}

// quote makes the user's text safe and short enough for a message.
func quote(s string) string {
	if len(s) > maxQuoted {
		return strconv.Quote(s[:maxQuoted]) + "..."
	}
	return strconv.Quote(s)
}

// list writes alternatives for a message.
func list[T any](items []T) string {
	if len(items) == 0 {
		return "none"
	}
	var words []string
	for _, item := range items[:min(len(items), maxListed)] {
		words = append(words, fmt.Sprint(item))
	}
	if more := len(items) - maxListed; more > 0 {
		words = append(words, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(words, ", ")
}
