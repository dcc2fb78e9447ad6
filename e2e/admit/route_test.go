//go:build e2e

package admit_test

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
)

const (
	inAgents = "?namespace=agents"
	// named is for jobs to validate, which Nomad does in the job's own namespace.
	named = `namespace = "agents"`
)

var methods = []string{"PUT", "POST"}

func TestForbiddenJobFailsInTheAuthorsTerminal(t *testing.T) {
	begin(t)
	p := startProxy(t)
	bad, good := jobFile(t, "bad", forbidden, "true", named), jobFile(t, "good", allowed, "true", nowhere+named)
	for _, command := range []string{"job run -detach ", "job plan ", "job validate "} {
		p.wantNomad(t, false, command+bad, "paddock admit", `task "g/t": config.egress.allow`, refusal)
	}
	if jobs := storedJobs(t); len(jobs) > 0 {
		t.Errorf("Nomad stored %s", jobs[0].ID)
	}
	if output, _ := p.nomad(t, "job", "validate", good); output != "Job validation successful\n" {
		t.Errorf("validate printed: %s", output)
	}
	p.wantNomad(t, true, "job run -detach "+good, "registration successful")
	p.wantNomad(t, true, "job plan "+good, "Job Modify Index")
}

func TestNodeRefusesAJobThatGoesAroundTheProxy(t *testing.T) {
	begin(t)
	for host, want := range map[string]string{forbidden: refusal, allowed: "it ran"} {
		tasks, err := around(t, jobFile(t, host, host, "echo it ran", "")).Tasks(t.Context(), 1)
		must(t, err)
		end, err := tasks[0].Wait(t.Context())
		must(t, err)
		said := []string{end.Stdout}
		for _, event := range end.Events {
			said = append(said, event.DisplayMessage)
		}
		if wantText(t, strings.Join(said, "\n"), want); end.Failed != (host == forbidden) {
			t.Errorf("%s: failed is %t", host, end.Failed)
		}
	}
}

func TestEveryRegisteringRouteIsChecked(t *testing.T) {
	begin(t)
	p := startProxy(t)
	routes := []struct{ id, path string }{
		{"a", "/v1/jobs"},
		{"b", "/v1/%6Aobs"},
		{"c", "/v1/job/c"},
		{"team/d", "/v1/job/team/d"},
		{"team/e", "/v1/job/" + url.PathEscape("team/e")},
		{"plan", "/v1/job/plan"},
		{"f/plan/x", "/v1/job/f/plan/x"},
		{"g/payload", "/v1/job/g/payload"},
	}
	for _, method := range methods {
		for _, r := range routes {
			p.want(t, 400, method, r.path+inAgents, `{"Job": `+jobJSON(t, r.id, forbidden, "")+`}`, refusal)
		}
		for _, path := range []string{"/v1/job/h/plan", "/v1/job/h%2Fplan"} {
			p.want(t, 400, method, path+inAgents, `{"Job": `+jobJSON(t, "h", forbidden, "")+`}`, refusal)
			p.want(t, 200, method, path+inAgents, `{"Job": `+jobJSON(t, "h", allowed, "")+`}`, "Annotations")
		}
		p.want(t, 200, method, "/v1/validate/job", `{"Job": `+jobJSON(t, "i", forbidden, named)+`}`, `"ValidationErrors":["task`, forbidden)
	}

	// Nomad does not take a job by another method, and we do not in another spelling.
	bad := jobJSON(t, "j", forbidden, "")
	p.want(t, 200, "GET", "/v1/jobs"+inAgents, `{"Job": `+bad+`}`, "[]")
	p.want(t, 400, "PUT", "/v1/jobs"+inAgents, `{"jOB": `+strings.ReplaceAll(bad, `"Config"`, `"CONFIG"`)+`}`, refusal)
	p.want(t, 400, "PUT", "/v1/jobs"+inAgents, `{"Job": `+jobJSON(t, "j", allowed, "")+`, "job": `+bad+`}`, `"Job" is given twice`)
	p.want(t, 400, "PUT", "/v1//jobs"+inAgents, `{"Job": `+bad+`}`, "segment")
	if jobs := storedJobs(t); len(jobs) > 0 {
		t.Fatalf("Nomad stored %s", jobs[0].ID)
	}

	for _, method := range methods {
		for _, r := range routes {
			p.want(t, 200, method, r.path+inAgents, `{"job": `+jobJSON(t, r.id, allowed, "")+`}`, "JobModifyIndex")
		}
	}
	if jobs := storedJobs(t); len(jobs) != len(routes) {
		t.Errorf("Nomad stored %d jobs, want %d", len(jobs), len(routes))
	}
}

// Each case is sent to Nomad itself, and the proxy must judge the job in the
// namespace where Nomad put it.
func TestNamespaceIsTheOneThatNomadUses(t *testing.T) {
	n := begin(t)
	token, _, err := n.ACLTokens().Self(nil)
	must(t, err)
	p := startProxy(t)
	p.token = token.SecretID
	direct := proxy{address: n.Address(), token: token.SecretID}

	for i, c := range []struct{ query, body, job string }{
		{}, {query: "agents"}, {body: "agents"}, {job: "agents"},
		{"default", "agents", "agents"}, {"agents", "default", "default"}, {"", "default", "agents"}, {"", "agents", "default"},
	} {
		id, path := fmt.Sprint("job", i), "/v1/jobs?namespace="+c.query
		body := fmt.Sprintf(`{"Namespace": %q, "Job": %s}`, c.body, jobJSON(t, id, allowed, fmt.Sprintf("namespace = %q", c.job)))
		direct.want(t, 200, "PUT", path, body)
		if _, _, err := n.Jobs().Info(id, &nomad.QueryOptions{Namespace: "agents"}); err == nil {
			p.want(t, 200, "PUT", path, body)
		} else {
			p.want(t, 400, "PUT", path, body, `profile "closed"`)
		}
	}
}

func TestNamespaceThatNoProfileListsKeepsItsOtherDrivers(t *testing.T) {
	n := begin(t)
	_, err := n.Namespaces().Register(&nomad.Namespace{Name: "web", Capabilities: &nomad.NamespaceCapabilities{EnabledTaskDrivers: []string{"docker"}}}, nil)
	must(t, err)
	token, _, err := n.ACLTokens().Self(nil)
	must(t, err)
	p := startProxy(t)
	p.token = token.SecretID
	body := `{"Job": ` + strings.Replace(jobJSON(t, "j", forbidden, ""), `"paddock"`, `"docker"`, 1) + `}`
	p.want(t, 200, "PUT", "/v1/jobs?namespace=web", body)
	p.want(t, 400, "PUT", "/v1/jobs"+inAgents, body, `add "docker" to admission.drivers`)
}

func TestStoredJobIsCheckedBeforeItStarts(t *testing.T) {
	begin(t)
	p := startProxy(t)
	for _, host := range []string{forbidden, allowed} {
		id := "team/" + host
		around(t, jobFile(t, id+"-p", host, "true", nowhere+"parameterized {}"))
		around(t, jobFile(t, id+"-c", host, "true", nowhere+`periodic { crons = ["0 0 1 1 *"] }`))
		around(t, jobFile(t, id, host, "true", nowhere))
	}
	before := len(storedJobs(t))

	for _, host := range []string{forbidden, allowed} {
		id, status, phrases := "team/"+host, 200, []string(nil)
		if host == forbidden {
			status, phrases = 400, []string{refusal}
		}
		for _, method := range methods {
			for path, body := range map[string]string{
				"-p/dispatch" + inAgents:         `{}`,
				"-p/dispatch":                    `{"namespace": "agents"}`,
				"-p/dispatch/payload" + inAgents: "not JSON",
				"-c/periodic/force" + inAgents:   "",
				"/evaluate" + inAgents:           "",
				"/scale" + inAgents:              `{"Count": 2, "Target": {"Group": "g"}}`,
			} {
				p.want(t, status, method, "/v1/job/"+id+path, body, phrases...)
			}
		}
		if grew := len(storedJobs(t)) > before; grew != (host == allowed) {
			t.Errorf("%s: Nomad made child jobs: %t", host, grew)
		}
	}
	bad := "team/" + forbidden
	p.wantNomad(t, false, "job dispatch -detach "+bad+"-p", refusal)
	p.want(t, 400, "PUT", "/v1/job/team/"+allowed+"/evaluate"+inAgents, `{"JobID": "`+bad+`"}`, "JobID")
	p.want(t, 404, "PUT", "/v1/job/absent/evaluate"+inAgents, "")

	// A refused job can always be stopped.
	p.want(t, 200, "PUT", "/v1/job/"+bad+"/scale"+inAgents, `{"Count": 0, "Target": {"Group": "g"}}`)
	p.wantNomad(t, true, "job stop -detach -yes "+bad+"-p")
}

func TestRevertIsJudgedByTheOldVersion(t *testing.T) {
	begin(t)
	p := startProxy(t)
	for version, host := range []string{forbidden, allowed, allowed} {
		around(t, jobFile(t, "job", host, fmt.Sprint("echo ", version), nowhere))
	}
	p.wantNomad(t, false, "job revert -detach job 0", refusal)
	p.want(t, 400, "POST", "/v1/job/job/revert", `{"JobID": "job", "Namespace": "agents"}`, refusal)
	p.want(t, 404, "POST", "/v1/job/job/revert"+inAgents, `{"JobID": "job", "JobVersion": 9}`, "no version 9")
	p.wantNomad(t, true, "job revert -detach job 1")
}

func TestPolicyIsNotRevealedToThoseWhoCannotSubmit(t *testing.T) {
	begin(t)
	p := startProxy(t)
	around(t, jobFile(t, "stored", forbidden, "true", nowhere+"parameterized {}"))
	for _, role := range []string{"nobody", "auditor", "dispatcher"} {
		caller := p.as(role)
		// The third is a job that Nomad itself would find fault with.
		for _, job := range []string{jobJSON(t, "j", forbidden, ""), jobJSON(t, "j", allowed, ""), jobJSON(t, "j", allowed, "priority = -1")} {
			for _, path := range []string{"/v1/jobs", "/v1/job/j/plan"} {
				if text := caller.want(t, 403, "PUT", path+inAgents, `{"Job": `+job+`}`); text != "Permission denied" {
					t.Errorf("%s was told: %s", role, text)
				}
			}
		}
		validated, started := 200, 400
		if role == "nobody" {
			validated, started = 403, 403
		}
		told := caller.want(t, validated, "PUT", "/v1/validate/job", `{"Job": `+jobJSON(t, "j", forbidden, named)+`}`) +
			caller.want(t, started, "PUT", "/v1/job/stored/dispatch"+inAgents, "{}")
		if strings.Contains(told, allowed) || strings.Contains(told, "profile") {
			t.Errorf("%s was told: %s", role, told)
		}
	}

	// Nomad finds these faults before it looks at the token.
	for query, fault := range map[string]string{inAgents + "&region=absent": "No path to region", "?namespace=absent": `job "j" is in nonexistent namespace`} {
		p.as("nobody").want(t, 500, "PUT", "/v1/jobs"+query, `{"Job": `+jobJSON(t, "j", forbidden, "")+`}`, fault)
	}

	// An author's token counts in the body too, and only in its own namespace.
	body := fmt.Sprintf(`{"SecretID": %q, "Job": %%s}`, tokens["author"])
	p.as("nobody").want(t, 400, "PUT", "/v1/jobs"+inAgents, fmt.Sprintf(body, jobJSON(t, "j", forbidden, "")), refusal)
	p.as("nobody").want(t, 200, "PUT", "/v1/jobs"+inAgents, fmt.Sprintf(body, jobJSON(t, "j", allowed, "")))
	p.want(t, 403, "PUT", "/v1/jobs", `{"Job": `+jobJSON(t, "j", forbidden, "")+`}`, "Permission denied")
}
