package nodeinit

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// starterPolicy has one verb, for the list of isolations.
//
//go:embed starter.hcl.tmpl
var starterPolicy string

// installPolicy writes a starter policy where there is none, and loads the policy as the plugin will.
func (s *setup) installPolicy() error {
	path := s.plugin[keyPolicy]
	var quoted []string
	for _, name := range s.Isolations {
		if !slices.Contains(plan.Isolations(), plan.Isolation(name)) {
			return fmt.Errorf("--isolation: %q is not one of %v", name, plan.Isolations())
		}
		quoted = append(quoted, strconv.Quote(name))
	}
	if quoted == nil {
		quoted = []string{strconv.Quote(string(plan.CloudHypervisor))}
	}

	switch {
	case path == "":
		s.note(doctor.Warn, "policy", "%s names none, so jobs get Cloud Hypervisor and any public host", s.nomad.pluginFile)
	case hasPolicy(path):
		s.note(doctor.OK, "policy", "kept %s", path)
	default:
		file := path
		if !isPolicyFile(path) {
			file = filepath.Join(path, "starter.hcl")
		}
		if err := s.files.write(file, 0o644, fmt.Appendf(nil, starterPolicy, strings.Join(quoted, ", "))); err != nil {
			return err
		}
		s.note(doctor.OK, "policy", "wrote %s", file)
	}

	rules, err := policy.Load(path)
	if err != nil {
		return err
	}
	s.permitted = rules.PermittedIsolations()
	if len(s.permitted) == 0 {
		return fmt.Errorf("%s has no profile, so it would refuse every job; add one", path)
	}
	for _, name := range s.Isolations {
		if !slices.Contains(s.permitted, plan.Isolation(name)) {
			return fmt.Errorf("the node has its policy already, which does not permit %s; add that to a profile's isolation", name)
		}
	}
	return nil
}

func isPolicyFile(name string) bool { return strings.EqualFold(filepath.Ext(name), ".hcl") }

// hasPolicy is false if path is missing, or is a directory with no policy files.
func hasPolicy(path string) bool {
	entries, err := os.ReadDir(path)
	if err != nil {
		return exists(path)
	}
	return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return isPolicyFile(e.Name()) && e.Name()[0] != '.' })
}
