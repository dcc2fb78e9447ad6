package policy

import (
	"flag"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// TestMain fixes the seed. Pass -rapid.seed=0 for a random one.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// The model spells out, by hand, what each pattern means in a small world.
var (
	modelNames = []plan.Host{"test", "a.test", "ba.test", "x.a.test", "y.x.a.test", "b.test", "a.example"}
	modelAddrs = []plan.Host{"192.0.2.1", "192.0.2.200", "2001:db8::1"}
	modelHosts = map[string][]plan.Host{
		"a.test": {"a.test"}, "A.Test.": {"a.test"}, "x.a.test": {"x.a.test"}, "b.test": {"b.test"},
		"*.a.test":  {"x.a.test", "y.x.a.test"},
		"*.test":    {"a.test", "ba.test", "x.a.test", "y.x.a.test", "b.test"},
		"*":         modelNames,
		"192.0.2.1": {"192.0.2.1"}, "192.0.2.0/25": {"192.0.2.1"}, "192.0.2.0/24": {"192.0.2.1", "192.0.2.200"},
		"[2001:db8::/32]": {"2001:db8::1"},
	}
	everyModelPort = []uint16{22, 79, 80, 81, 443, 444, 65535}
	modelPorts     = map[string][]uint16{
		"": {80, 443}, ":22": {22}, ":80": {80}, ":443": {443}, ":1-80": {22, 79, 80}, ":81-443": {81, 443}, ":*": everyModelPort,
	}
)

type modelEntry struct{ host, ports string }

func drawEntries(t *rapid.T, label string, most int) []modelEntry {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) modelEntry {
		e := modelEntry{rapid.SampledFrom(names(modelHosts)).Draw(t, "host"), rapid.SampledFrom(names(modelPorts)).Draw(t, "ports")}
		if label == "deny" && strings.Contains(e.host, "2") {
			e.ports = "" // a denied address takes none
		}
		return e
	}), 0, most).Draw(t, label)
}

func written(entries []modelEntry) (out []string) {
	for _, e := range entries {
		out = append(out, e.host+e.ports)
	}
	return out
}

func modelAllows(allow, deny []modelEntry, at plan.Endpoint) bool {
	for _, e := range deny {
		if (e.host == "*" || slices.Contains(modelHosts[e.host], at.Host)) && (e.ports == "" || slices.Contains(modelPorts[e.ports], at.Port)) {
			return false
		}
	}
	return slices.ContainsFunc(allow, func(e modelEntry) bool {
		return slices.Contains(modelHosts[e.host], at.Host) && slices.Contains(modelPorts[e.ports], at.Port)
	})
}

func modelEndpoints() (all []plan.Endpoint) {
	for _, host := range slices.Concat(modelNames, modelAddrs) {
		for _, port := range everyModelPort {
			all = append(all, plan.Endpoint{Host: host, Port: port})
		}
	}
	return all
}

func TestConnectAgreesWithModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		allow, deny := drawEntries(t, "allow", 5), drawEntries(t, "deny", 2)
		p, err := new(Policy).Decide(Request{Spec: Spec{Image: "alpine", Egress: &EgressSpec{Allow: written(allow), Deny: written(deny)}}})
		if err != nil {
			t.Fatal(err)
		}
		for _, e := range modelEndpoints() {
			if v := p.Egress.Connect(e.Host, e.Port); v.Allow != modelAllows(allow, deny, e) {
				t.Fatalf("%s: %+v", e, v)
			}
		}
	})
}

func TestNoPlanExceedsItsProfile(t *testing.T) {
	hcl := func(items []string) string { return strings.ReplaceAll(fmt.Sprintf("%q", items), " ", ",") }
	var admitted, refused int
	rapid.Check(t, func(t *rapid.T) {
		allow, deny := drawEntries(t, "allow", 8), drawEntries(t, "deny", 1)
		isolation := rapid.SampledFrom(plan.Isolations())
		isolations := rapid.SliceOfN(isolation, 1, 3).Draw(t, "isolations")
		most := rapid.IntRange(1, 4).Draw(t, "most")
		p, err := Parse("policy.hcl", fmt.Appendf(nil, profileWith(`
			isolation = [%s]
			egress {
			  allow = %s
			  deny  = %s
			  max_connections = %[4]d
			  max_connections_per_second = %[4]d
			  max_bytes_sent = "%[4]dG"
			}
			storage {
			  max_snapshots = %[4]d
			  max_snapshot_space = "%[4]dG"
			  volumes = ["v1", "v3*"]
			  max_volume_space = "%[4]dG"
			}
			max {
			  cpus = %[4]d
			  pids = %[4]d
			  memory = "%[4]dG"
			  disk = "%[4]dG"
			  output = "%[4]dG"
			  timeout = "%[4]dm"
			  cpu_time = "%[4]dm"
			}`), `"`+strings.ReplaceAll(message.List(isolations), ", ", `","`)+`"`, hcl(written(allow)), hcl(written(deny)), most))
		if err != nil {
			t.Fatal(err)
		}

		// Ask for one thing at a time, or hardly any job would be admitted.
		n := rapid.IntRange(1, 5).Draw(t, "n")
		size, minutes := fmt.Sprint(n, "G"), fmt.Sprint(n, "m")
		for _, req := range []Request{
			{CPUs: float64(n)}, {Memory: plan.Size(n) * plan.GiB}, {DefaultIsolation: plan.Namespace}, {AllowPrivate: []string{"10.0.0.0/8"}},
			{Spec: Spec{Isolation: string(isolation.Draw(t, "isolation"))}},
			{Spec: Spec{Limits: &LimitsSpec{Pids: n}}}, {Spec: Spec{Limits: &LimitsSpec{Disk: size}}}, {Spec: Spec{Limits: &LimitsSpec{Output: size}}},
			{Spec: Spec{Limits: &LimitsSpec{Timeout: minutes}}}, {Spec: Spec{Limits: &LimitsSpec{CPUTime: minutes}}},
			{Spec: Spec{Egress: &EgressSpec{MaxConnections: n}}}, {Spec: Spec{Egress: &EgressSpec{MaxConnectionsPerSecond: n}}},
			{Spec: Spec{Egress: &EgressSpec{MaxBytesSent: size}}}, {Spec: Spec{Egress: &EgressSpec{Mode: "observe"}}},
			{Spec: Spec{Snapshot: "a", Setup: []string{"make"}}}, {Spec: Spec{Volumes: []VolumeSpec{{fmt.Sprint("v", n), "/v", ""}}}},
			{Spec: Spec{Volumes: []VolumeSpec{{"v1", "/v", size}, {"v30", "/w", "1G"}}}},
			{Spec: Spec{Egress: &EgressSpec{Allow: written(drawEntries(t, "job", 2))}}},
			{Spec: Spec{Egress: &EgressSpec{Rules: []RuleSpec{{Host: rapid.SampledFrom(names(modelHosts)).Draw(t, "rule")}}}}},
		} {
			req.Namespace, req.Spec.Image = "default", "alpine"
			decided, err := p.Decide(req)
			if err != nil {
				refused++
				continue
			}
			l, e, quota := decided.Limits, decided.Egress, decided.Storage.Quota
			room := plan.Size(most) * plan.GiB
			for _, v := range decided.Storage.NamedVolumes {
				room -= v.Size
				if room < 0 || !slices.Contains([]string{"v1", "v3", "v30"}, v.Name) {
					t.Fatalf("volumes %+v", decided.Storage.NamedVolumes)
				}
			}
			for _, v := range []float64{
				l.CPUs, float64(l.Pids), l.Timeout.Minutes(), l.CPUTime.Minutes(),
				float64(l.Memory) / float64(plan.GiB), float64(l.Disk) / float64(plan.GiB), float64(l.Output) / float64(plan.GiB),
				float64(e.Budget.Connections), float64(e.Budget.ConnectionsPerSecond), float64(e.Budget.BytesSent) / float64(plan.GiB),
				float64(quota.Snapshots), float64(quota.SnapshotSpace) / float64(plan.GiB), float64(quota.VolumeSpace) / float64(plan.GiB),
			} {
				if v <= 0 || v > float64(most) {
					t.Fatalf("limits %+v, budget %+v", l, e.Budget)
				}
			}
			if !slices.Contains(isolations, decided.Isolation) || e.Observe || e.Address("a.test", netip.MustParseAddr("10.0.0.1"), false).Allow {
				t.Fatalf("got %+v", decided)
			}
			if len(e.Allow) == 0 {
				continue
			}
			admitted++
			for _, at := range modelEndpoints() {
				if e.Connect(at.Host, at.Port).Allow && !modelAllows(allow, deny, at) {
					t.Fatalf("%v reaches %s", e.Allow, at)
				}
			}
		}
	})
	if admitted == 0 || refused == 0 {
		t.Errorf("%d jobs with egress were admitted and %d refused, which proves nothing", admitted, refused)
	}
}
