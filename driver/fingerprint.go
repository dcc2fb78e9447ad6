package driver

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/node/health"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/sys/version"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// checkInterval is how often the driver looks at the host again.
	checkInterval = 30 * time.Second
	// policyInterval is how often it looks for an edit of the policy to report.
	// Requests do not wait for that.
	policyInterval = time.Second
	// firstReportWait is how long the first report waits for probes. Most end sooner, so a
	// node that was upgraded or rebooted is seldom reported unhealthy.
	firstReportWait = 3 * time.Second
)

// Fingerprint reports the node's health promptly, then whenever it changes. Only
// the plugin process that stays gets this call, so the node's background work starts here too.
func (d *driver) Fingerprint(_ *pb.FingerprintRequest, stream pb.Driver_FingerprintServer) error {
	node := d.node.Load()
	go node.Run(stream.Context())
	d.reportHealth(node, stream)
	return nil
}

func (d *driver) reportHealth(node *configuredNode, stream pb.Driver_FingerprintServer) {
	var (
		ctx     = stream.Context()
		began   = time.Now()
		last    *pb.FingerprintResponse
		known   service.PolicyStatus
		checked time.Time // zero if a check is due
	)
	for tick := time.Tick(policyInterval); ctx.Err() == nil; {
		status := node.PolicyStatus()
		if status != known && status.Detail != "" {
			d.log.Error("the policy's files cannot be used", "error", status.Detail, "policy_in_force", status.Hash)
		}
		if status != known || last == nil || time.Since(checked) >= checkInterval {
			known, checked = status, time.Now()
			d.nomadPorts.refresh() // they cannot be read once the agent has gone
			isolations := node.Health.Check(ctx, node.PermittedIsolations())
			tooEarly := last == nil && time.Since(began) < firstReportWait && slices.ContainsFunc(isolations, health.Status.Pending)
			if now := node.fingerprint(status, isolations); !tooEarly && !proto.Equal(now, last) {
				if err := stream.Send(now); err == nil {
					last = now
				}
			}
		}
		select {
		case <-ctx.Done():
		case <-tick:
		case <-node.Health.Ended():
			checked = time.Time{}
		}
	}
}

func (n *configuredNode) fingerprint(rules service.PolicyStatus, isolations []health.Status) *pb.FingerprintResponse {
	attributes := map[string]*pb.Attribute{}
	set := func(key, value string) {
		attributes["driver."+name+"."+key] = &pb.Attribute{Value: &pb.Attribute_StringVal{StringVal: value}}
	}
	for _, isolation := range plan.Isolations() {
		set("isolation."+string(isolation), "") // withdraws the attribute
	}
	var ready, probing, missing []string
	for _, status := range isolations {
		isolation := string(status.Isolation)
		switch {
		case status.Pending():
			probing = append(probing, isolation)
		case status.Err != nil:
			missing = append(missing, fmt.Sprintf("No %s: %s.", isolation, summarize(status.Err)))
		default:
			ready = append(ready, isolation)
			set("isolation."+isolation, status.Version)
		}
	}
	if len(probing) > 0 {
		missing = append(missing, fmt.Sprintf("Waiting for a first sandbox to run under: %s.", strings.Join(probing, ", ")))
	}
	set("version", version.Version)
	set("policy_hash", rules.Hash)
	if registry, _ := n.Host.Registry(); registry != nil { // the plugin's configuration has been checked
		set("sharing", registry.Fingerprint())
	}
	key, keyErr := n.Host.Key()
	if keyErr == nil {
		set("record_key", key.Public().String())
	}

	state, description := pb.FingerprintResponse_UNHEALTHY, strings.Join(missing, " ")
	switch {
	case !rules.Usable:
		description = ""
	case os.Geteuid() != 0:
		description = "Paddock needs the Nomad client to run as root."
	case keyErr != nil:
		description = fmt.Sprintf("Records cannot be sealed: %v", keyErr)
	case len(ready) > 0:
		state = pb.FingerprintResponse_HEALTHY
		description = fmt.Sprintf("Ready: %s. %s", strings.Join(ready, ", "), description)
	case len(isolations) == 0:
		description = "The policy has no profile, so no job may run."
	case len(probing) == 0 && len(isolations) < len(plan.Isolations()):
		description += " Jobs may use other isolations only where a policy permits them."
	}
	// Nomad reconsiders a waiting job when the node's attributes change, not when its health
	// does. It also overlooks a withdrawal just after a plugin has died. So these two always
	// have a value, and the first follows the health.
	if state != pb.FingerprintResponse_HEALTHY {
		ready = nil
	}
	set("isolations", cmp.Or(strings.Join(ready, ","), "none"))
	set("probing", cmp.Or(strings.Join(probing, ","), "none"))
	description = strings.TrimSpace(rules.Summary + " " + description)
	return &pb.FingerprintResponse{Attributes: attributes, Health: state, HealthDescription: oneLine(description)}
}

// summarize shortens the cause of a failed probe, which the log has whole.
func summarize(err error) string {
	if probe, ok := errors.AsType[*doctor.ProbeError](err); ok {
		return fmt.Sprintf("a probe sandbox failed: %.300s. %s. The Nomad client's log has the details", probe.Cause, probe.Fix)
	}
	return err.Error()
}
