package policy

import (
	"strings"
	"testing"
)

func FuzzFiles(f *testing.F) {
	f.Add(testdata(f, "policy.hcl"), testdata(f, "job.hcl"))
	f.Fuzz(func(t *testing.T, policy, job string) {
		p, policyErr := Parse("policy.hcl", []byte(policy))
		spec, specErr := ParseSpec("job.hcl", []byte(job))
		errs := []error{policyErr, specErr}
		if p != nil {
			_, err := p.Decide(Request{Spec: spec, Namespace: "agents"})
			errs = append(errs, err)
		}
		for _, err := range errs {
			if err != nil && strings.ContainsAny(err.Error(), "\x00\x1b\r") {
				t.Errorf("a control character reached the message %q", err)
			}
		}
	})
}
