package driver

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/version"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// choreInterval is how often the driver looks at the host again, and sweeps.
	choreInterval = 30 * time.Second
	// policyInterval is how often it looks for an edit of the policy to report.
	// Requests do not wait for that.
	policyInterval = time.Second
)

// Fingerprint reports the node's health at once, then whenever it changes. Only
// the plugin process that stays gets this call, so the sweeping starts here too.
func (d *driver) Fingerprint(_ *pb.FingerprintRequest, stream pb.Driver_FingerprintServer) error {
	node, ctx := d.node.Load(), stream.Context()
	go node.records.serve(ctx, d.log)
	go d.collect(ctx, node)
	go every(ctx, choreInterval, func() {
		d.agent.endpoints() // while the agent is there to be seen
		if err := node.sweep(ctx); err != nil {
			d.log.Warn("could not remove what collected allocations left", "error", err)
		}
	})
	var (
		last   *pb.FingerprintResponse
		known  policyStatus
		probed time.Time
	)
	every(ctx, policyInterval, func() {
		status := node.policyStatus()
		if status == known && time.Since(probed) < choreInterval {
			return
		}
		if status != known && status.log != "" {
			d.log.Error("the policy's files cannot be used", "error", status.log, "policy_in_force", status.hash)
		}
		known, probed = status, time.Now()
		if now := node.fingerprint(status); !proto.Equal(now, last) && stream.Send(now) == nil {
			last = now
		}
	})
	return nil
}

// every calls f now and at each interval, until ctx ends.
func every(ctx context.Context, interval time.Duration, f func()) {
	for tick := time.Tick(interval); ctx.Err() == nil; {
		f()
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}

func (n *node) fingerprint(rules policyStatus) *pb.FingerprintResponse {
	attributes := map[string]*pb.Attribute{}
	set := func(key, value string) {
		attributes["driver."+name+"."+key] = &pb.Attribute{Value: &pb.Attribute_StringVal{StringVal: value}}
	}
	var ready, missing []string
	for _, isolation := range policy.Isolations() {
		found, err := n.host.Probe(isolation)
		if err != nil {
			found = "" // withdraws the attribute
			missing = append(missing, fmt.Sprintf("No %s: %v.", isolation, err))
		} else {
			ready = append(ready, string(isolation))
		}
		set("isolation."+string(isolation), found)
	}
	set("isolations", strings.Join(ready, ","))
	set("version", version.Version)
	set("policy_hash", rules.hash)
	key, keyErr := n.host.Key()
	if keyErr == nil {
		set("record_key", key.Public().String())
	}

	health, description := pb.FingerprintResponse_UNHEALTHY, strings.Join(missing, " ")
	switch {
	case !rules.usable:
		description = ""
	case os.Geteuid() != 0:
		description = "Paddock needs the Nomad client to run as root."
	case keyErr != nil:
		description = fmt.Sprintf("Records cannot be sealed: %v", keyErr)
	case len(ready) > 0:
		health = pb.FingerprintResponse_HEALTHY
		if rules.hash == "" && ready[0] != string(policy.CloudHypervisor) {
			description += " Jobs may use the others only where a policy permits, and this node has none."
		}
		description = fmt.Sprintf("Ready: %s. %s", strings.Join(ready, ", "), description)
	}
	description = strings.TrimSpace(rules.health + " " + description)
	return &pb.FingerprintResponse{Attributes: attributes, Health: health, HealthDescription: oneLine(description)}
}
