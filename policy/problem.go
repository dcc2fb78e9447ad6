package policy

import (
	"errors"
	"fmt"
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
