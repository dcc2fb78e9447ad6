package client

import (
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestAdmissionReadsAJobAsItsSpec(t *testing.T) {
	rules, err := policy.Parse("policy.hcl", []byte(`
credential "api" {
  from_env = "KEY"
  hosts    = ["api.test"]
}
profile "p" {
  namespaces  = ["agents"]
  credentials = ["api"]
}`))
	if err != nil {
		t.Fatal(err)
	}
	spec := Spec{Name: "one", Node: "node", Request: policy.Request{Namespace: "agents", Memory: plan.GiB, Spec: policy.Spec{
		Image: "python:3.13", Entrypoint: []string{}, Command: "sh", Args: []string{"${HOME}", "$${a} %{b} %%{c}", ""}, Credentials: []string{"api"},
		Egress: &policy.EgressSpec{Rules: []policy.RuleSpec{{Host: "api.test", Methods: []string{"GET"}}}, MaxConnections: 7},
		Limits: &policy.LimitsSpec{},
	}}}
	var job nomad.Job
	sent, err := json.Marshal(newJob(spec, 2000))
	if err == nil {
		err = json.Unmarshal(sent, &job)
	}
	if err != nil {
		t.Fatal(err)
	}
	verdict := admit.Judge(rules, &job)
	if len(verdict.Problems)+len(verdict.Warnings) > 0 {
		t.Fatalf("problems: %v; warnings: %v", verdict.Problems, verdict.Warnings)
	}
	if got := verdict.Tasks[0].Request; !reflect.DeepEqual(got.Spec, spec.Spec) || got.Memory != spec.Memory {
		t.Errorf("got %+v, want %+v", got, spec.Request)
	}
}

func TestLabelsSurviveAJob(t *testing.T) {
	for _, labels := range []map[string]string{nil, {"a.b": "${node.unique.id} & é=", "empty": ""}} {
		if got := decodeLabels(encodeLabels(labels)); !maps.Equal(got, labels) {
			t.Errorf("got %v, want %v", got, labels)
		}
	}
}

func TestMatch(t *testing.T) {
	var boxes []*Sandbox
	for _, info := range []Info{{ID: "ab12", Name: "web", Task: "a"}, {ID: "ab12", Name: "web", Task: "b"}, {ID: "cd34", Name: "ab"}, {ID: "ef56", Name: "job/dispatch-1", Task: "a"}} {
		boxes = append(boxes, &Sandbox{Info: info})
	}
	for ref, want := range map[string][]string{
		"web": {"ab12/a", "ab12/b"}, "web/b": {"ab12/b"}, "AB12/a": {"ab12/a"}, "ab": {"cd34"}, "cd34": {"cd34"}, "cd3": nil,
		"job/dispatch-1": {"ef56/a"}, "job/dispatch-1/a": {"ef56/a"}, "": nil, "/a": nil, "we": nil, "web/c": nil,
	} {
		var got []string
		for _, box := range match(boxes, ref) {
			got = append(got, box.Ref())
		}
		if !slices.Equal(got, want) {
			t.Errorf("%q matches %v, want %v", ref, got, want)
		}
	}
}
