package driver

import (
	"errors"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// policyBackup is the file in the state directory that has the last good policy.
const policyBackup = "policy.json"

// errNoPolicy does not give the cause, which would quote the policy to a job's author.
var errNoPolicy = errors.New("the node's policy cannot be used: the operator will find the cause in the Nomad client's log")

// rules returns the policy in force, which after a broken edit is the last good one.
func (n *nodeSettings) rules() (*policy.Policy, error) {
	if rules, _ := n.policy.Current(); rules != nil {
		return rules, nil
	}
	return nil, recoverable{errNoPolicy}
}

// permittedIsolations returns those that some job may use, which are the only ones to probe.
func (n *nodeSettings) permittedIsolations() []plan.Isolation {
	rules, err := n.rules()
	if err != nil {
		return nil
	}
	return rules.PermittedIsolations()
}

// permit checks one request to reach a running task against the policy as it is now.
func (n *nodeSettings) permit(box *sandbox.Sandbox, access ...policy.Access) error {
	return n.permitJob(box.Labels()[labelNamespace], box.Labels()[labelJob], access...)
}

func (n *nodeSettings) permitJob(namespace, job string, access ...policy.Access) error {
	rules, err := n.rules()
	if err != nil {
		return err
	}
	for _, a := range access {
		if err := rules.Permit(a, namespace, job); err != nil {
			return err
		}
	}
	return nil
}

// A policyStatus is what the node says of its policy. It is comparable.
type policyStatus struct {
	usable bool
	hash   string
	// Anybody who may read the node sees its health. So that gets only the place of
	// a problem, and the log the rest.
	health, log string
}

func (n *nodeSettings) policyStatus() (s policyStatus) {
	rules, err := n.policy.Current()
	if s.usable = rules != nil; s.usable {
		s.hash = rules.Hash()
	}
	if err == nil {
		return s
	}
	state := "The policy cannot be used"
	if s.usable {
		state = "The policy's latest edit is broken, so the last good one applies"
	}
	s.health, s.log = fmt.Sprintf("%s: %s. The Nomad client's log has the details.", state, policy.Summary(err)), err.Error()
	return s
}
