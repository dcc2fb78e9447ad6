package policy

import (
	"cmp"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/pathrule"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (d decision) verifier(limits plan.Limits) *plan.Verifier {
	spec, at := d.req.Spec.Verifier, d.at.field("verifier")
	if spec == nil {
		return nil
	}
	v := spec.Resolve(limits, func(setting string, err error) {
		place := at.field(setting)
		if setting == "timeout" {
			place = place.about(spec.Timeout)
		}
		place.add(err)
	})
	for at, entry := range each(at.field("files"), spec.Files) {
		file := ParseVerifierFile(entry)
		file.Source = d.source(at, file.Source)
		at.add(plan.CheckVerifierPath(file.Destination))
		if top, _, _ := strings.Cut(file.Source, "/"); top == "local" && !d.req.Operator {
			at.addf(`%s is copied to /local, where the agent would see it: put it elsewhere in the task's directory, such as "tests"`, message.Quote(file.Source))
		}
		for _, input := range d.req.Spec.Inputs {
			if from := path.Clean(input.Source); pathrule.Contains(from, file.Source) || pathrule.Contains(file.Source, from) {
				at.addf("%s overlaps the input %s, where the agent would see it", message.Quote(file.Source), message.Quote(from))
			}
		}
		v.Files = append(v.Files, file)
	}
	return &v
}

// ParseVerifierFile reads SOURCE[:DESTINATION]. With no destination a relative source
// keeps its path in the workspace, and any other its last name.
func ParseVerifierFile(entry string) plan.Input {
	source, destination, _ := strings.Cut(entry, ":")
	usual := path.Clean(source)
	if path.IsAbs(usual) || pathrule.Contains("..", usual) {
		usual = path.Base(usual)
	}
	return plan.Input{Source: source, Destination: path.Clean(cmp.Or(destination, usual))}
}
