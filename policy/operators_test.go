package policy_test

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy"
)

const recordServerProfiles = `
profile "open" { namespaces = ["team"] }
profile "closed" {
  namespaces = ["sealed"]
  exec       = false
}
`

func TestRecordServerIsDecidedByItsNamespace(t *testing.T) {
	rules, err := policy.Parse("policy.hcl", []byte(recordServerProfiles+`operators { namespaces = ["ops"] }`))
	if err != nil {
		t.Fatal(err)
	}
	server := policy.Spec{ServeRecords: true, Volumes: []policy.VolumeSpec{}}
	for _, c := range []struct {
		namespace string
		spec      policy.Spec
		refusal   string
	}{
		{"team", server, ""},
		{"ops", server, ""},
		{"ops-2", server, "no profile"},
		{"sealed", server, "exec setting"},
		{"ops", policy.Spec{ServeRecords: true, Command: "sh"}, "runs nothing"},
	} {
		err := rules.DecideRecordServer(policy.Request{Namespace: c.namespace, Spec: c.spec})
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("in %s got %v, want %q", c.namespace, err, c.refusal)
		}
		if got := rules.IsOperators(c.namespace); got != (c.namespace == "ops") {
			t.Errorf("%s is the operators': %t", c.namespace, got)
		}
	}
	if _, err := rules.Decide(policy.Request{Namespace: "team", Spec: policy.Spec{Image: "python", ServeRecords: true}}); err == nil {
		t.Error("a sandbox was given serve_records")
	}
	if without, _ := policy.Parse("policy.hcl", []byte(recordServerProfiles)); without.Hash() == rules.Hash() {
		t.Error("the operators are not in the policy's hash")
	}
}

func TestOperatorsAreNamedOnceAndInFull(t *testing.T) {
	for want, texts := range map[string][]string{
		"no wildcard":     {`operators { namespaces = ["ops-*"] }`},
		"of their own":    {"operators {\nnamespaces = [\"a\"]\nauditors = [\"a\"]\n}"},
		"at least one":    {`operators { namespaces = [] }`},
		"already defined": {`operators { namespaces = ["a"] }`, `operators { namespaces = ["b"] }`},
	} {
		var files []policy.File
		for _, text := range texts {
			files = append(files, policy.File{Name: "policy.hcl", Text: []byte(text)})
		}
		if _, err := policy.ParseFiles(files...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
