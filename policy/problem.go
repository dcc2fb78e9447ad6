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

// A location is a place in the configuration at which problems can be reported. The
// locations below it, which field and each return, share its list of problems, so that
// the user hears of all of them at once.
type location struct {
	problems *Problems
	path     []Step
	value    string
}

func newRootLocation() location { return location{problems: new(Problems)} }

func (at location) field(name string) location {
	return location{problems: at.problems, path: append(slices.Clip(at.path), Step{name, -1})}
}

// withValue returns the location with the text that the user wrote there, for [Problem.Value].
func (at location) withValue(value string) location {
	at.value = value
	return at
}

// each yields the elements of the list at a location, each with its own location.
func each[T any](at location, items []T) iter.Seq2[location, T] {
	return func(yield func(location, T) bool) {
		if len(items) > maxListLength {
			at.reportf("%d entries are more than the limit of %d", len(items), maxListLength)
			return
		}
		for i, item := range items {
			path := slices.Clone(at.path)
			path[len(path)-1].Index = i
			text, _ := any(item).(string)
			if !yield(location{at.problems, path, text}, item) {
				return
			}
		}
	}
}

func (at location) reportf(format string, args ...any) {
	*at.problems = append(*at.problems, Problem{at.path, at.value, fmt.Sprintf(format, args...)})
}

// report records err, unless it is nil.
func (at location) report(err error) {
	if err != nil {
		at.reportf("%v", err)
	}
}

// err returns the [Problems], or nil.
func (at location) err() error {
	if len(*at.problems) == 0 {
		return nil
	}
	return *at.problems
}
