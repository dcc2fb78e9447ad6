package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	defaultCertificateTTL = 10 * time.Minute
	minCertificateTTL     = 10 * time.Second
	maxCertificateTTL     = time.Hour
)

type certificateBlock struct {
	PKI        string `hcl:"pki"`
	Role       string `hcl:"role,optional"`
	CommonName string `hcl:"common_name,optional"`
	SPIFFEID   string `hcl:"spiffe_id,optional"`
	TTL        string `hcl:"ttl,optional"`
}

var (
	// trustDomain and nameSegment have the characters that the SPIFFE ID standard permits.
	trustDomain = lazy.Regexp(`^[a-z0-9._-]{1,255}$`)
	nameSegment = lazy.Regexp(`^[\w.-]*[\w-][\w.-]*$`)
)

func (b certificateBlock) parse(at location, credential string) *plan.Certificate {
	c := &plan.Certificate{
		Mount: strings.Trim(strings.TrimSpace(b.PKI), "/"), Role: cmp.Or(strings.TrimSpace(b.Role), "paddock-"+credential), OwnRole: b.Role != "",
		CommonName: strings.TrimSpace(b.CommonName), SPIFFEID: strings.TrimSpace(b.SPIFFEID),
	}
	if slices.ContainsFunc(strings.Split(c.Mount, "/"), func(s string) bool { return !nameSegment.MatchString(s) || s == "sign" || s == "issue" }) {
		at.field("pki").reportf(`%s is not a mount: write where the engine is mounted, such as "pki", and name any role in role`, message.Quote(b.PKI))
	}
	if c.OwnRole && !syntax.Name.MatchString(c.Role) {
		at.field("role").reportf("%s is not a role's name: use letters, digits, -, _ and .", message.Quote(b.Role))
	}
	if c.CommonName == "" && c.SPIFFEID == "" {
		at.reportf("the certificate would name nobody: add spiffe_id or common_name")
	}
	if c.CommonName != "" {
		checkIdentityTemplate(at.field("common_name"), strings.Split(c.CommonName, "."), "{job}.{namespace}.agents.example.com")
	}
	if c.SPIFFEID != "" {
		const example = "spiffe://example.com/nomad/{namespace}/{job}"
		rest, ok := strings.CutPrefix(c.SPIFFEID, "spiffe://")
		domain, path, _ := strings.Cut(rest, "/")
		if ok && trustDomain.MatchString(domain) {
			checkIdentityTemplate(at.field("spiffe_id"), strings.Split(path, "/"), example)
		} else {
			at.field("spiffe_id").reportf("it must begin with spiffe:// and a trust domain in lower case, as in %q", example)
		}
	}

	var err error
	c.TTL, err = plan.ParseDuration(cmp.Or(b.TTL, plan.FormatDuration(defaultCertificateTTL)))
	at.field("ttl").report(err)
	if err == nil && (c.TTL < minCertificateTTL || c.TTL > maxCertificateTTL) {
		at.field("ttl").reportf("it must be from %s to %s", plan.FormatDuration(minCertificateTTL), plan.FormatDuration(maxCertificateTTL))
	}
	return c
}

// checkIdentityTemplate refuses the segments of a name that could come out the same for two jobs that it should tell apart.
func checkIdentityTemplate(at location, segments []string, example string) {
	isInvalid := func(s string) bool {
		return s != plan.NamespaceMark && s != plan.JobMark && !nameSegment.MatchString(s)
	}
	switch {
	case slices.ContainsFunc(segments, isInvalid):
		at.reportf("each part must be letters, digits, - and _, or else %s or %s alone, as in %q", plan.NamespaceMark, plan.JobMark, example)
	case slices.Contains(segments, plan.JobMark) && !slices.Contains(segments, plan.NamespaceMark):
		at.reportf("a job in any other namespace could take the same ID, and with it this name: add %s, as in %q", plan.NamespaceMark, example)
	}
}
