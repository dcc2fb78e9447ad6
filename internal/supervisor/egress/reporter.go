package egress

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	text "github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	maxListedDenials = 32
	// maxNotifiedHosts keeps a scan from crowding out a task's other events.
	maxNotifiedHosts = 32
)

// A reporter logs the events of a sandbox's network, and tells the task's owner and the
// workload of those that concern them.
type reporter struct {
	config ServiceConfig
	// hint returns what the workload can do about a denial.
	hint func(plan.DenialCode, plan.Endpoint) string

	mu       sync.Mutex
	notified []string // the hosts of whose denial the owner has been told
	listed   []string // the workload's list of denials, oldest first
}

// logEvent returns only when all have been told, so a workload can read why a connection
// was denied as soon as it has been.
func (r *reporter) logEvent(e record.Event) {
	r.config.LogEvent(e)
	r.config.Active()
	switch {
	case e.Type == record.TypeApproval:
		r.reportApproval(e)
	case e.Type == record.TypeHostRequest:
		r.reportHostRequest(e)
	case e.Verdict == record.Deny:
		r.reportDenial(e)
	}
}

func (r *reporter) reportDenial(e record.Event) {
	line := e.Summary()
	r.mu.Lock()
	defer r.mu.Unlock()

	if len(r.notified) < maxNotifiedHosts && !slices.Contains(r.notified, e.Host) {
		r.notified = append(r.notified, e.Host)
		r.config.Notify("Egress: " + line)
		if len(r.notified) == maxNotifiedHosts {
			r.config.Notify("Egress: denials of further hosts are in the audit log only")
		}
	}
	line += r.hint(e.Code, plan.Endpoint{Host: plan.Host(e.Host), Port: e.Port})
	if slices.Contains(r.listed, line) {
		return
	}
	r.listed = append(r.listed[max(0, len(r.listed)+1-maxListedDenials):], line)
	r.config.ShowDenials(strings.Join(r.listed, "\n") + "\n")
}

func (r *reporter) forgetDenials() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listed = nil
}

// reportApproval tells the task's owner that a request waits, or has stopped waiting.
func (r *reporter) reportApproval(e record.Event) {
	line := "Approval " + e.Summary()
	if e.Verdict == "" {
		target := r.config.ID
		if id := r.config.Vault.Identity; id != nil {
			target = text.Shell([]string{"--nomad", "--task", id.Task, id.AllocID})
		}
		line += ". To see it: paddock approve " + target
	}
	r.config.Notify(line)
}

// reportHostRequest tells the task's owner that the workload has asked for a host, or has its answer.
func (r *reporter) reportHostRequest(e record.Event) {
	line := "Request " + e.Summary()
	if e.Verdict == "" {
		line += ". An operator can answer it: see `paddock requests`"
	}
	r.config.Notify(line)
}

// taskName tells an approver who is asking.
func (r *reporter) taskName() string {
	if id := r.config.Vault.Identity; id != nil {
		return fmt.Sprintf("task %q of allocation %s in namespace %s", id.Task, id.AllocID, id.Namespace)
	}
	return "sandbox " + r.config.ID
}
