package plan

import "testing"

func TestGitHubApprovalsSeeThroughEscapes(t *testing.T) {
	c := Credential{Forge: new(Forge), Approvals: []Approval{{Requests: Rule{Paths: []string{"/repos/*/*/releases"}}}}}
	for path, want := range map[string]bool{
		"/repos/acme/app/releases%23x":   true,
		"/repos/acme/app/releases%253Fx": true,
		"/repos/acme/app/%2572eleases":   true,
		"/repos/acme/app/labels/c%23":    false,
	} {
		if _, marked := c.ApprovalFor([]string{"POST"}, path); marked != want {
			t.Errorf("%s: marked is %t", path, marked)
		}
	}
}
