package client

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// A Placement says which of a cluster's nodes may run the sandboxes that a client starts.
type Placement struct {
	// NodePool is empty for the spec's pool, or else the namespace's default.
	NodePool    string
	Constraints []*nomad.Constraint
}

// IsZero reports whether the placement leaves the choice of node to Nomad.
func (p Placement) IsZero() bool { return p.NodePool == "" && len(p.Constraints) == 0 }

func (p Placement) apply(job *nomad.Job) {
	if p.NodePool != "" {
		job.NodePool = &p.NodePool
	}
	job.Constraints = append(job.Constraints, p.Constraints...)
}

// admits reports whether a node of that pool may be chosen.
func (p Placement) admits(nodePool string) bool {
	return p.NodePool == "" || p.NodePool == nomad.NodePoolAll || p.NodePool == nodePool
}

var (
	// An operator is a run of symbols, or a word with space around it.
	constraintSyntax = lazy.Regexp(`^(?:\$\{([^{}]+)\}|([^\s${}=!<>~]+))(?:\s*([=!<>~]+)\s*|\s+(\w+)(?:\s+|$))(.*)$`)
	attributeSyntax  = lazy.Regexp(`^((attr|meta)\..+|node\.(class|datacenter|pool|unique\.id|unique\.name))$`)
	quotedValue      = lazy.Regexp(`^(".*"|'.*')$`)

	unaryOperators  = []string{nomad.ConstraintAttributeIsSet, nomad.ConstraintAttributeIsNotSet}
	binaryOperators = []string{
		"=", "==", "is", "!=", "not", "<", "<=", ">", ">=", nomad.ConstraintRegex, nomad.ConstraintVersion, nomad.ConstraintSemver,
		nomad.ConstraintSetContains, nomad.ConstraintSetContainsAll, nomad.ConstraintSetContainsAny,
	}
)

// ParseConstraint reads a constraint as Nomad prints one, such as "${meta.rack} = r1".
// The ${} around the attribute may be left out.
func ParseConstraint(text string) (*nomad.Constraint, error) {
	parts := constraintSyntax().FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return nil, errors.New("write ATTRIBUTE OPERATOR VALUE in single quotes, such as '${meta.rack} = r1'")
	}
	attribute, operator, value := cmp.Or(parts[1], parts[2]), cmp.Or(parts[3], parts[4]), parts[5]
	unary := slices.Contains(unaryOperators, operator)
	switch {
	case !attributeSyntax.MatchString(attribute):
		return nil, fmt.Errorf("a node has no %q: name attr.NAME, meta.NAME, node.class, node.datacenter, node.pool, node.unique.id or node.unique.name", attribute)
	case !unary && !slices.Contains(binaryOperators, operator):
		return nil, fmt.Errorf("%q is not one of the operators %s", operator, strings.Join(slices.Concat(binaryOperators, unaryOperators), ", "))
	case unary && value != "":
		return nil, fmt.Errorf("%s takes no value", operator)
	case !unary && value == "":
		return nil, fmt.Errorf("%s needs a value after it", operator)
	case quotedValue.MatchString(value): // Nomad would compare the quotes too, so != would admit every node
		return nil, fmt.Errorf("write the value %s without its quotes", value)
	}
	return nomad.NewConstraint("${"+attribute+"}", operator, value), nil
}
