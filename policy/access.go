package policy

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// An Access is a way into a running task. Its value is the profile's setting.
type Access string

// The kinds of access. A profile permits both unless it says otherwise.
const (
	// Exec runs a command of the caller's choice in the sandbox.
	Exec Access = "exec"
	// Control is any other operation of the control stream, such as an approval.
	Control Access = "control"
)

// Permit returns why a job's running tasks may not be reached in that way, or nil.
// It is not part of a plan, so that an edit of the policy binds tasks that already run.
func (p *Policy) Permit(access Access, namespace, job string) error {
	profile, err := p.profileFor(Request{Namespace: namespace, Job: job})
	if err != nil {
		return err
	}
	if profile.Closed[access] {
		return wire.Denied.Errorf("%s is not permitted by profile %q: the operator can set %[1]s = true there", access, profile.Name)
	}
	return nil
}

func isFalse(setting *bool) bool { return setting != nil && !*setting }
