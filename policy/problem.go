package policy

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// Problems is the error that [Policy.Decide] returns: everything that is wrong
// with a request. It prints one problem to a line.
type Problems []Problem

// A Problem is one reason for a refusal.
type Problem struct {
	// Path leads from the task's config block to the setting at fault, which the
	// job may have left out. What Nomad supplies starts with its own name instead:
	// namespace, user, env, resources or volume_mount.
	Path []Step
	// Value is the entry or setting at fault, as written. It is empty where there
	// is none, and for arguments and variables, which may hold secrets.
	Value string
	// Message gives the cause and the fix.
	Message string
}

// A Step selects an attribute or block by name, and then perhaps one of its
// elements or repeats.
type Step struct {
	Name  string
	Index int // -1 for the whole
}

// Field names the setting at fault, such as "egress.allow".
func (p Problem) Field() string {
	names := make([]string, len(p.Path))
	for i, s := range p.Path {
		names[i] = s.Name
	}
	return strings.Join(names, ".")
}

func (p Problem) String() string { return p.Field() + ": " + p.Message }

// Unwrap gives the problems their code, which is how other processes learn of a denial.
func (ps Problems) Unwrap() error { return wire.Denied }

func (ps Problems) Error() string {
	errs := make([]error, len(ps))
	for i, p := range ps {
		errs[i] = errors.New(p.String())
	}
	return fmt.Sprint(message.Join(errs))
}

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
