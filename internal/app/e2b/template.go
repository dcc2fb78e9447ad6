package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// BaseTemplate is the one that the SDKs ask for by default.
const BaseTemplate = "base"

// restrictions are the fields of a request that ask for less than its template gives.
type restrictions struct {
	CPUs     int32   `json:"cpuCount,omitempty"`
	MemoryMB int32   `json:"memoryMB,omitempty"`
	Internet *bool   `json:"allow_internet_access,omitempty"` // true is whatever the template allows
	Network  network `json:"network,omitzero"`
}

type network struct {
	AllowOut []string     `json:"allowOut,omitempty"`
	DenyOut  []string     `json:"denyOut,omitempty"`
	Public   *bool        `json:"allowPublicTraffic,omitempty"`
	Rules    networkRules `json:"rules,omitempty"`
	MaskHost string       `json:"maskRequestHost,omitempty"`
}

func (n *network) UnmarshalJSON(data []byte) error {
	type plain network
	return decode(data, (*plain)(n))
}

// specFor returns the sandbox that opts ask for.
func (s *Server) specFor(key *apikey.Key, opts options) (spec client.Spec, err error) {
	name := opts.Template
	snap, isSnapshot, err := findSnapshot(key, name)
	if err != nil {
		return spec, err
	}
	if isSnapshot {
		name = snap.template
	}

	builtSize, isOfBuilt := parseSnapshotTemplate(name)
	switch template, ok := s.template(key, name); {
	case opts.Built != nil:
		spec.Request = s.builtRequest(opts.Built.size)
		spec.Node, spec.Spec.Snapshot = opts.Built.Node, opts.Built.Snapshot
	case isSnapshot && isOfBuilt:
		spec.Request = s.builtRequest(builtSize)
	case ok:
		spec.Request = template.Request
	case isSnapshot && name == noTemplate, !isSnapshot && isImage(name):
		spec.Request = s.Base
		spec.Spec.Image, spec.ForeignImage = name, true
	default:
		return spec, s.errNoTemplate(key, name)
	}
	if isSnapshot {
		spec.Node, spec.Spec = snap.node, fromSnapshot(spec.Spec, snap.storeName())
	}
	if err := opts.addVolumes(&spec); err != nil {
		return spec, err
	}
	if err := opts.Restrictions.Network.Rules.checkHosts(spec.Spec); err != nil {
		return spec, err
	}
	spec.Namespace, spec.Spec = key.Namespace, spec.Spec.WithVolumesOf(key.Name)
	return spec, opts.Restrictions.apply(&spec.Request)
}

// isImage wants a tag, a digest or a path, so that a mistyped template pulls nothing.
func isImage(name string) bool { return strings.ContainsAny(name, ":/@") }

func (s *Server) template(key *apikey.Key, name string) (policy.Template, bool) {
	for _, t := range s.Templates {
		if t.Name == name && t.Serves(key.Namespace) {
			return t, true
		}
	}
	return policy.Template{}, false
}

func (s *Server) errNoTemplate(key *apikey.Key, name string) error {
	var names []string
	for _, t := range s.Templates {
		if t.Serves(key.Namespace) {
			names = append(names, t.Name)
		}
	}
	return errorf(http.StatusNotFound, "there is no template %.100q: build it, or give an image with its tag, such as python:3.13-slim, or one of the operator's templates (%s)",
		name, cmp.Or(strings.Join(names, ", "), "there are none"))
}

func (s *Server) findTemplate(c *call) error {
	id := c.PathValue("name")
	if _, isOperators := s.template(c.key, id); !isOperators {
		name, tag, _ := strings.Cut(id, ":")
		tags := s.tagsOf(c.Context(), c.key, name)
		if !slices.ContainsFunc(tags, func(t builtTag) bool { return tag == "" || t.Tag == tag }) {
			return s.errNoTemplate(c.key, id)
		}
		id = templateID(c.key, tags[0].Name)
	}
	return c.reply(http.StatusOK, map[string]any{"templateID": id, "public": false})
}

func isEverything(entry string) bool { return entry == "0.0.0.0/0" || entry == "::/0" }

func (only restrictions) apply(r *policy.Request) (err error) {
	if only.CPUs != 0 {
		most := cmp.Or(r.CPUs, client.DefaultCPUs)
		r.CPUs = float64(only.CPUs)
		if r.CPUs < 0 || r.CPUs > most {
			return invalid("cpuCount can only lower the template's, which is %v", most)
		}
	}
	if only.MemoryMB != 0 {
		most := cmp.Or(r.Memory, client.DefaultMemory)
		r.Memory = plan.Size(only.MemoryMB) * plan.MiB
		if r.Memory < 0 || r.Memory > most {
			return invalid("memoryMB can only lower the template's, which is %s", most)
		}
	}
	if only.closesNetwork() {
		r.Spec, err = r.Spec.NarrowEgress(only.Network.AllowOut)
		if err != nil {
			return err
		}
	}
	if deny := only.denied(); len(deny) > 0 {
		r.Spec = r.Spec.DenyEgress(deny)
	}
	return nil
}

// LoadTemplates returns the templates at path, unless that is empty. If base has an image or
// a snapshot, it adds base as [BaseTemplate], with warm sandboxes.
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
// and time limits unless it has its own.
func fillFromBase(r *policy.Request, base policy.Request) {
	r.Operator, r.AllowPrivate, r.DefaultIsolation = base.Operator, base.AllowPrivate, base.DefaultIsolation
	r.CPUs, r.Memory = cmp.Or(r.CPUs, base.CPUs), cmp.Or(r.Memory, base.Memory)
	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, base.Spec.Isolation)
	r.Spec.Limits = cmp.Or(r.Spec.Limits, new(policy.LimitsSpec))
	r.Spec.Limits.Timeout = cmp.Or(r.Spec.Limits.Timeout, base.Spec.Limits.Timeout)
	r.Spec.Limits.Paused = cmp.Or(r.Spec.Limits.Paused, base.Spec.Limits.Paused)
}
