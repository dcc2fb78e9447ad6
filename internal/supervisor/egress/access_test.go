package egress

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A liveSandbox is one whose access a test changes.
type liveSandbox struct {
	*testSandbox
	access   *liveAccess
	requests *HostRequests
}

func startLive(t *testing.T, o options) (s liveSandbox) {
	o.configure = func(c *handlerConfig) {
		s.access = newLiveAccess(plan.Access{Plan: c.Plan})
		s.requests = newHostRequests(s.access, true, c.LogEvent)
		c.Access, c.HostRequests = s.access, s.requests
	}
	s.testSandbox = start(t, o)
	return s
}

func hosts(entry string) []plan.Destination {
	return []plan.Destination{must(plan.ParseDestination(entry))}
}

// underProfile returns the change to a policy with a profile that has these settings.
func underProfile(credential, settings string) func(*plan.Access) {
	rules := must(policy.Parse("policy.hcl", fmt.Appendf(nil, "%s\nprofile \"p\" {\nnamespaces = [\"*\"]\n%s\n}", credential, settings)))
	return func(a *plan.Access) { a.Permission = new(rules.Permission("default", "job", a.Plan)) }
}

func egressBlock(settings string) string {
	return "egress {\nprivate = [\"127.0.0.0/8\"]\n" + settings + "\n}"
}

func TestAnOpenConnectionIsResetWhenItsHostIsTakenAway(t *testing.T) {
	for name, change := range map[string]func(*plan.Access){
		"revoked":             func(a *plan.Access) { a.RevokedHosts = hosts("a.test") },
		"its address revoked": func(a *plan.Access) { a.RevokedHosts = hosts("127.0.0.0/8") },
		"quarantined":         func(a *plan.Access) { a.Quarantined = true },
		"closed by its owner": func(a *plan.Access) { a.Network.Restricted = true },
		"no longer allowed":   underProfile("", egressBlock(`allow = ["b.test:*"]`)),
		"denied":              underProfile("", egressBlock("allow = [\"*:*\"]\ndeny = [\"a.test\"]")),
		"no longer private":   underProfile("", `egress { allow = ["a.test:*"] }`),
		"now with a rule":     underProfile("", egressBlock("rule {\nhost = \"a.test:*\"\nmethods = [\"GET\"]\n}")),
	} {
		t.Run(name, func(t *testing.T) {
			host := serveTCP(t, echo).as("a.test")
			s := startLive(t, allow(host))
			conn, before := s.dial(host), s.access.get()
			converse(t, conn, "\x00one", "\x00one")

			s.access.update(underProfile("", egressBlock(`allow = ["*:*"]`)))
			converse(t, conn, "two", "two")

			s.access.update(change)
			wantReset(t, conn)
			await(t, "the reset to be recorded", func() bool { return len(s.recorded(isDenial)) > 0 })

			s.access.update(func(a *plan.Access) { *a = before })
			converse(t, s.dial(host), "\x00three", "\x00three")
		})
	}
}

func TestACredentialMustSuitThePlanAndThePolicy(t *testing.T) {
	host := serveWeb(t, "https", 2, hello).as("a.test")
	s := startLive(t, withCredential(host, `paths = ["/a", "/b"]`))
	profile := "credentials = [\"key\"]\n" + egressBlock("")

	s.access.update(underProfile(withCredential(host, `paths = ["/b", "/c"]`).policy, profile))
	s.get("https://"+host+"/a").want(http.StatusForbidden, "outside credential")
	s.get("https://" + host + "/b").want(http.StatusOK)
	s.get("https://"+host+"/c").want(http.StatusForbidden, "outside credential")

	s.access.update(underProfile(strings.Replace(withCredential(host).policy, "UNUSED", "ANOTHER", 1), profile))
	awaitReset(t, s.testSandbox)
	s.get("https://"+host+"/b").want(http.StatusForbidden, `no longer gives this task credential "key"`)
	equal(t, "the withheld credentials", fmt.Sprint(s.access.get().Withheld()), "[key]")
}

// awaitReset waits for a withdrawal to end the one open connection. Until then it could end a new one too.
func awaitReset(t *testing.T, s *testSandbox) {
	t.Helper()
	await(t, "the connection to be reset", func() bool {
		return len(s.recorded(func(e record.Event) bool { return e.Type == record.TypeClose })) > 0
	})
}

func TestAGrantedHostIsInspectedAndHeldToTheProfilesRules(t *testing.T) {
	host := serveWeb(t, "https", 2, hello).as("a.test")
	s := startLive(t, allow("b.test"))
	s.get("https://"+host+"/").want(http.StatusForbidden, "/request/"+host)

	s.access.update(func(a *plan.Access) { a.Granted = hosts(host) })
	s.get("https://" + host + "/").want(http.StatusOK)
	await(t, "the request to be recorded", func() bool { return len(s.recorded(isRequest)) == 1 })

	s.access.update(underProfile("", egressBlock(fmt.Sprintf("rule {\nhost = %q\npaths = [\"/docs\"]\n}", host))))
	awaitReset(t, s.testSandbox)
	s.get("https://"+host+"/").want(http.StatusForbidden, "matches no rule")
	s.get("https://" + host + "/docs").want(http.StatusOK)
}

func TestRequestsForHostsAreBounded(t *testing.T) {
	s := startLive(t, options{job: "egress {\nallow = [\"b.test\"]\ndeny = [\"no.test\"]\n}"})
	ask := func(host, reason string) reply { return s.post(1, "http://paddock.internal/request/"+host, reason) }
	ask("b.test", "why").want(http.StatusOK, "allowed already")
	ask("no.test", "why").want(http.StatusForbidden, "deny list of the job")
	ask("a.test", " ").want(http.StatusBadRequest, "give a reason")
	ask("a.test", strings.Repeat("x", 501)).want(http.StatusRequestEntityTooLarge)
	for _, wide := range []string{"*", "*.test", "a.test:*", "a.test:1-2", "10.0.0.0/8"} {
		ask(wide, "why").want(http.StatusBadRequest, "ask for one host")
	}

	answers := make(chan reply)
	for i := range maxWaitingAsks {
		go func() { answers <- ask(fmt.Sprintf("host%d.test", i), "a\x1b[2J\nreason") }()
	}
	await(t, "the requests", func() bool { return len(s.requests.Waiting()) == maxWaitingAsks })
	equal(t, "the reason", s.requests.Waiting()[0].Reason, "a?[2J reason")
	ask("more.test", "why").want(http.StatusTooManyRequests, "are waiting")

	s.requests.Answer(control.CheckedOrder{Order: control.Order{Kind: control.OrderGrant, Hosts: hosts("host0.test"), For: time.Hour}, By: "alice"})
	(<-answers).want(http.StatusOK, "alice granted it for 1h")
	s.requests.Answer(control.CheckedOrder{Order: control.Order{Kind: control.OrderRefuse, Hosts: hosts("*.test")}, By: "alice"})
	for range maxWaitingAsks - 1 {
		(<-answers).want(http.StatusForbidden, "alice refused it")
	}
	ask("host1.test", "please").want(http.StatusForbidden, "alice refused it")
	ask("more.test", "why").want(http.StatusTooManyRequests, "too often")
	equal(t, "the events", len(s.recorded(ofType(record.TypeHostRequest))), 2*maxWaitingAsks)
}
