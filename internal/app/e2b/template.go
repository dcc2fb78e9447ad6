package e2b

import (
	"cmp"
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
	AllowOut []string `json:"allowOut,omitempty"`
	DenyOut  []string `json:"denyOut,omitempty"`
	Public   bool     `json:"allowPublicTraffic,omitempty"`
}

func (n *network) UnmarshalJSON(data []byte) error {
	type plain network
	return decode(data, (*plain)(n))
}

// specFor returns the sandbox thaopts options ask for.
func (s *Server) specFor(key *apikey.Key, opts options) (spec client.Spec, err error) {
	name := opts.Template
	snap, isSnapshot, err := findSnapshot(key, name)
	if err != nil {
		return spec, err
	}
	if isSnapshot {
		name = snap.template
	}

	switch template, ok := s.template(key, name); {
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
	spec.Namespace = key.Namespace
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
	return errorf(http.StatusNotFound, "there is no template %.100q: give an image with its tag, such as python:3.13-slim, or one of the operator's templates (%s)",
		name, cmp.Or(strings.Join(names, ", "), "there are none"))
}

func (s *Server) findTemplate(c *call) error {
	t, ok := s.template(c.key, c.PathValue("name"))
	if !ok {
		return s.errNoTemplate(c.key, c.PathValue("name"))
	}
	return c.reply(http.StatusOK, map[string]any{"templateID": t.Name, "public": false})
}

func isEverything(entry string) bool { return entry == "0.0.0.0/0" || entry == "::/0" }

func (only restrictions) apply(r *policy.Request) (err error) {
	if only.Network.Public {
		return invalid("allowPublicTraffic is not supported: a request to a port always needs the sandbox's traffic access token")
	}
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
	if isFalse(only.Internet) || len(only.Network.AllowOut) > 0 || slices.ContainsFunc(only.Network.DenyOut, isEverything) {
		r.Spec, err = r.Spec.NarrowEgress(only.Network.AllowOut)
		if err != nil {
			return err
		}
	}
	if deny := slices.DeleteFunc(slices.Clone(only.Network.DenyOut), isEverything); len(deny) > 0 {
		r.Spec = r.Spec.DenyEgress(deny)
	}
	return nil
}
