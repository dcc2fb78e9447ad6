package policy

import (
	"cmp"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	defaultApprovalTimeout = 10 * time.Minute
	maxApprovalTimeout     = plan.Day
)

type approvalBlock struct {
	Methods   []string          `hcl:"methods,optional"`
	Paths     []string          `hcl:"paths,optional"`
	Approvers map[string]string `hcl:"approvers"`
	Timeout   string            `hcl:"timeout,optional"`
}

func (b approvalBlock) parse(at report) plan.Approval {
	a := plan.Approval{Requests: parseRequests(at, b.Methods, b.Paths), Approvers: map[string]string{}}
	var err error
	a.Timeout, err = plan.ParseDuration(cmp.Or(b.Timeout, plan.FormatDuration(defaultApprovalTimeout)))
	at.field("timeout").add(err)
	if err == nil && (a.Timeout < time.Second || a.Timeout > maxApprovalTimeout) {
		at.field("timeout").addf("it must be from 1s to %s", plan.FormatDuration(maxApprovalTimeout))
	}

	at = at.field("approvers")
	if len(b.Approvers) == 0 {
		at.addf(`name at least one, as in { alice = "ssh-ed25519 AAAA..." }`)
	}
	for _, name := range names(b.Approvers) {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(b.Approvers[name]))
		switch {
		case !syntax.Name.MatchString(name):
			at.addf("%s is not a name: use letters, digits, -, _ and .", message.Quote(name))
		case err != nil || key.Type() != ssh.KeyAlgoED25519:
			at.addf("%s needs a public Ed25519 key: paste the .pub file that `ssh-keygen -t ed25519` writes", name)
		default:
			a.Approvers[name] = strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key)))
		}
	}
	return a
}
