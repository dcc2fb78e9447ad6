package policy

import (
	"reflect"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
)

// operators is who may act across namespaces. Its fields are exported for the policy's hash.
type operators struct {
	Namespaces []string
	Keys       map[string]string `json:",omitempty"`
	Auditors   []string          `json:",omitempty"`
}

type operatorsBlock struct {
	Namespaces []string          `hcl:"namespaces,optional"`
	Keys       map[string]string `hcl:"keys,optional"`
	Auditors   []string          `hcl:"auditors,optional"`
}

func (b operatorsBlock) parse(at location) *operators {
	if len(b.Namespaces)+len(b.Keys)+len(b.Auditors) == 0 {
		at.field("namespaces").reportf("name at least one, or remove the block")
	}
	o := &operators{Keys: parseKeys(at.field("keys"), b.Keys)}
	o.Namespaces, o.Auditors = parseNamespaces(at.field("namespaces"), b.Namespaces), parseNamespaces(at.field("auditors"), b.Auditors)
	for _, name := range o.Auditors {
		if slices.Contains(o.Namespaces, name) {
			at.field("auditors").reportf("%s is also in namespaces: give auditors a namespace of their own", message.Quote(name))
		}
	}
	return o
}

// parseNamespaces takes no wildcard, which would also match the namespaces that teams are given later.
func parseNamespaces(at location, entries []string) (names []string) {
	for at, entry := range each(at, entries) {
		name := strings.TrimSpace(entry)
		if !syntax.Name.MatchString(name) {
			at.reportf("%s is not a namespace: write its whole name, with no wildcard", message.Quote(entry))
		}
		names = append(names, name)
	}
	return names
}

// OperatorKeys maps the names of those who may sign orders to their public keys, each as a line of authorized_keys.
func (p *Policy) OperatorKeys() map[string]string { return orZero(p.operators).Keys }

// IsOperators reports whether the policy names a namespace as the operators'.
func (p *Policy) IsOperators(namespace string) bool {
	return slices.Contains(orZero(p.operators).Namespaces, namespace)
}

// IsAuditors reports whether the policy names a namespace as the auditors', who read every record and change nothing.
func (p *Policy) IsAuditors(namespace string) bool {
	return slices.Contains(orZero(p.operators).Auditors, namespace)
}

// DecideRecordServer is [Policy.Decide] for a task with serve_records, which has no sandbox
// and so no plan. An operators' or auditors' namespace needs no profile for it.
func (p *Policy) DecideRecordServer(req Request) error {
	at := newRootLocation()
	setting := at.field("serve_records")
	if !reflect.DeepEqual(req.Spec.withoutEmptyLists(), Spec{ServeRecords: true}) {
		setting.reportf("a task that serves records runs nothing: remove the other settings of its config")
	}
	if p.IsOperators(req.Namespace) || p.IsAuditors(req.Namespace) {
		return at.err()
	}
	profile, err := p.profileFor(req)
	if err != nil {
		return err
	}
	decision{policy: p, profile: profile, req: req, at: at}.needAccess(setting, "serving records")
	return at.err()
}

// withoutEmptyLists undoes Nomad's way of sending a list of blocks that a job does not have.
func (s Spec) withoutEmptyLists() Spec {
	for _, field := range reflect.ValueOf(&s).Elem().Fields() {
		if field.Kind() == reflect.Slice && field.Len() == 0 {
			field.SetZero()
		}
	}
	return s
}
