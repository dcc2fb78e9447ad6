package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/policy"
)

// LoadTemplates returns the templates at path, unless that is empty. If base has an image or
// a snapshot, it adds base as [BaseTemplate], with warm spares.
func LoadTemplates(path string, base policy.Request, warm int) (templates []policy.Template, err error) {
	if path != "" {
		templates, err = policy.LoadTemplates(path)
		if err != nil {
			return nil, err
		}
	}
	for i := range templates {
		fillFromBase(&templates[i].Request, base)
	}
	switch hasBase := base.Spec.Image != "" || base.Spec.Snapshot != ""; {
	case warm < 0 || warm > policy.MaxWarm:
		return nil, fmt.Errorf("--warm takes a number from 0 to %d", policy.MaxWarm)
	case !hasBase && warm > 0:
		return nil, errors.New("--warm needs --image; a template in a file has its own warm setting")
	case hasBase && slices.ContainsFunc(templates, func(t policy.Template) bool { return t.Name == BaseTemplate }):
		return nil, fmt.Errorf("both %s and the flags describe the template %q: leave out --image", path, BaseTemplate)
	case hasBase:
		templates = append(templates, policy.Template{Name: BaseTemplate, Warm: warm, Request: base})
	}
	return templates, nil
}

// fillFromBase gives a template the operator's rights, and base's isolation, CPUs, memory
// and timeout unless it has its own.
func fillFromBase(r *policy.Request, base policy.Request) {
	r.Operator, r.AllowPrivate, r.DefaultIsolation = base.Operator, base.AllowPrivate, base.DefaultIsolation
	r.CPUs, r.Memory = cmp.Or(r.CPUs, base.CPUs), cmp.Or(r.Memory, base.Memory)
	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, base.Spec.Isolation)
	r.Spec.Limits = cmp.Or(r.Spec.Limits, new(policy.LimitsSpec))
	r.Spec.Limits.Timeout = cmp.Or(r.Spec.Limits.Timeout, base.Spec.Limits.Timeout)
}
