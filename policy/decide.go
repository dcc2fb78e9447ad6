package policy

import (
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Request is a job's spec, with what Nomad or the command line knows about it.
type Request struct {
	Spec Spec
	// Namespace and Job, which is an ID, choose the profile. Only the namespace is a
	// boundary, since anybody in it can pick any ID.
	Namespace, Job string
	User           string
	Env            map[string]string
	// CPUs and Memory take the profile's defaults when zero.
	CPUs   float64
	Memory plan.Size
	Mounts []Mount
	// CPUShare says that CPUs is a share, as Nomad's MHz are, and not a cap.
	CPUShare bool
	// savedCPUs is the number of processors in the saved VM that the request restores, if any.
	savedCPUs float64

	// Operator is set for the caller of `paddock run`, who owns the host. It
	// permits local images and the two fields below. A profile still applies.
	Operator bool
	// ForeignImage says that the operator did not choose the image, which is then
	// judged and pulled as a job's.
	ForeignImage bool
	// AllowPrivate lists more non-public ranges that the sandbox may reach.
	AllowPrivate []string
	// DefaultIsolation applies if the spec names none and the profile permits it.
	DefaultIsolation plan.Isolation
}

// Decide returns the plan for a request, or the [Problems] that refuse it. A
// plan never exceeds its profile, and nothing that the job asked for is quietly
// reduced.
//
// The plan shares memory with the policy, and must not be modified in place.
func (p *Policy) Decide(req Request) (plan.Plan, error) {
	profile, err := p.profileFor(req)
	if err != nil {
		return plan.Plan{}, err
	}
	d := decision{policy: p, profile: profile, req: req, at: newRootLocation()}
	isolation, img := d.isolation(), d.image()
	decided := plan.Plan{
		Profile:       profile.Name,
		PolicyHash:    p.hash,
		Isolation:     isolation,
		Image:         img.String(),
		AnonymousPull: d.anonymous(img),
		Credentials:   d.credentials(),
		VaultRole:     profile.VaultRole,
		HostVolumes:   d.volumes(),
		Storage:       d.storage(),
		MaxSandboxes:  profile.MaxSandboxes,
	}
	setProcess(&decided, d.at, req)
	decided.Limits = d.limits(decided.Isolation)
	d.files(&decided)
	decided.Storage.ImageMounts = d.imageMounts(decided)
	d.checkURLsGetCredentials(decided)
	d.checkWorker()
	if req.Spec.ServeRecords {
		d.at.field("serve_records").reportf("this setting is for the task in jobs/records.nomad.hcl, which has no sandbox: remove it")
	}
	decided.Idle = req.Spec.Idle.parse(d.at.field("idle"))
	decided.Audit, decided.Privileged = d.audit(), d.privileged(decided.Isolation)
	decided.DenySyscalls = orZero(req.Spec.Syscalls).parse(d.at.field("syscalls"))
	decided.Egress = d.egress(decided.Credentials, decided.Limits.Timeout)
	for _, c := range decided.Credentials {
		for _, name := range c.Variables() {
			setEnv(&decided, name, c.Placeholder())
		}
	}
	trustGatewayForPostgres(&decided)
	if err := d.at.err(); err != nil {
		return plan.Plan{}, err
	}
	return decided, nil
}

// A decision is one run of Decide. Each method decides one part of the plan,
// and carries on after a problem so as to find the rest.
type decision struct {
	policy  *Policy
	profile *profile
	req     Request
	at      location
}

// hasNoProfile reports whether the request is decided by the built-in defaults.
func (d decision) hasNoProfile() bool { return d.profile.isBuiltIn() }

// refuse reports that the profile's setting lacks what was asked for.
func (d decision) refuse(at location, asked, setting, permitted string) {
	if d.hasNoProfile() {
		at.reportf("%s is not permitted without a policy: the operator must write a profile whose %s permits it", asked, setting)
		return
	}
	at.reportf("%s is not permitted by profile %q, whose %s is: %s. The operator can change that", asked, d.profile.Name, setting, permitted)
}

func (d decision) isolation() plan.Isolation {
	permitted := d.profile.Isolations
	if d.req.Spec.Isolation == "" {
		if d.req.Operator && slices.Contains(permitted, d.req.DefaultIsolation) {
			return d.req.DefaultIsolation
		}
		return permitted[0]
	}
	at := d.at.field("isolation").withValue(d.req.Spec.Isolation)
	isolation := parseIsolation(at, d.req.Spec.Isolation)
	if isolation != "" && !slices.Contains(permitted, isolation) {
		d.refuse(at, message.Quote(string(isolation)), "isolation list", message.List(permitted))
	}
	return isolation
}

func (d decision) image() image {
	if d.req.Spec.Image == "" && (d.req.Spec.Snapshot != "" || d.req.Spec.KeptDisk != "") {
		return image{} // only the node knows it, and decides again
	}
	if plan.IsBuilt(d.req.Spec.Image) { // likewise
		_, err := plan.ImageSnapshot(d.req.Spec.Image)
		d.at.field("image").withValue(d.req.Spec.Image).report(err)
		return image{}
	}
	return d.permittedImage(d.at.field("image"), d.req.Spec.Image)
}

// permittedImage reads a reference, and holds it to the profile's rules for images.
func (d decision) permittedImage(at location, ref string) image {
	at = at.withValue(ref)
	img, err := parseImage(ref)
	if err != nil {
		at.report(err)
		return image{}
	}
	exempt := img.String() == plan.Scratch || d.req.Operator && !d.req.ForeignImage && (img.scheme != "" || d.hasNoProfile())
	permitted := d.profile.Images
	if d.hasNoProfile() {
		permitted = []string{anyRegistryImage}
	}
	if !exempt && !slices.ContainsFunc(permitted, img.matches) {
		asked := message.Quote(img.String())
		switch {
		case img.scheme != "":
			asked += ", a path on the host,"
		case img.internal:
			asked += ", in an internal registry that no wildcard matches,"
		}
		d.refuse(at, asked, "images list", message.List(d.profile.Images))
	} else if !exempt && d.profile.RequireDigest && img.digest == "" {
		at.reportf("%s has no digest, which profile %q requires: add @sha256:DIGEST, as `docker buildx imagetools inspect` shows it",
			message.Quote(img.String()), d.profile.Name)
	}
	return img
}

func (d decision) credentials() []plan.Credential {
	var granted []plan.Credential
	for at, name := range each(d.at.field("credentials"), d.req.Spec.Credentials) {
		name = strings.TrimSpace(name)
		switch {
		case slices.ContainsFunc(granted, func(c plan.Credential) bool { return c.Name == name }):
		case slices.Contains(d.profile.Credentials, name):
			c := d.policy.credentials[name]
			for _, other := range granted {
				at.report(c.Conflict(other))
			}
			d.checkUsable(at, name)
			granted = append(granted, c)
		case d.req.Operator && d.hasNoProfile():
			at.reportf("%s is not defined: pass --policy with a file that has that credential block (defined now: %s)",
				message.Quote(name), message.List(d.profile.Credentials))
		default:
			d.refuse(at, message.Quote(name), "credentials list", message.List(d.profile.Credentials))
		}
	}
	return d.policy.withFallbacks(d.profile, granted)
}

func (d decision) limits(isolation plan.Isolation) plan.Limits {
	resources, block := d.at.field("resources"), d.at.field("limits")
	if d.req.Operator {
		resources = d.at // they are flags
	}
	asked := orZero(d.req.Spec.Limits).parse(block)
	asked.CPUs = cpusLimit.check(resources, d.req.CPUs)
	if d.req.Memory > 0 && d.req.Memory < isolation.MinMemory() {
		asked.Memory = d.req.Memory // refused below, with the minimum that matters
	} else {
		asked.Memory = memoryLimit.check(resources, d.req.Memory)
	}
	limits := d.profile.resolveLimits(resources, block, asked)
	limits.BurstCPUs = d.burstCPUs(limits.CPUs)
	if least := isolation.MinMemory(); limits.Memory < least {
		resources.field("memory").reportf("%s is below the minimum of %s for %s isolation", limits.Memory, least, isolation)
	}
	return limits
}

func (d decision) egress(credentials []plan.Credential, timeout time.Duration) plan.Egress {
	at := d.at.field("egress")
	e := orZero(d.req.Spec.Egress).parse(at)
	e.Operator = d.req.Operator
	e.Profile = d.profile.Egress
	e.Budget = d.profile.resolveBudget(at, e.Budget, timeout)
	if e.Observe && !d.profile.Observe {
		d.refuse(at.field("mode"), `"observe"`, "egress.observe", "false")
	}

	var bound []plan.Destination
	for _, c := range credentials {
		if c.OnlyFallback {
			continue
		}
		bound = append(bound, c.Hosts()...)
		for _, host := range c.Hosts() {
			e.Allow = append(e.Allow, plan.AllowEntry{To: host, From: "credential " + c.Name})
		}
	}
	d.allowFetch(&e)
	e.Intercept = slices.Concat(d.profile.Intercept, bound)
	allowFallbacks(&e, credentials)
	d.applyRegistries(at, &e)
	d.checkPassthrough(at.field("passthrough"), e)
	if e.Profile != nil {
		e.Allow = d.restrictToProfile(e.Allow, bound)
		e.Standby = slices.DeleteFunc(e.Standby, func(host plan.Destination) bool { return !host.Within(e.Profile.Ceiling) })
	}

	// A job in observe mode may dial any host, so it could reach everything in the
	// profile's private ranges.
	if !e.Observe {
		e.Private = d.profile.Private
	}
	if len(d.req.AllowPrivate) > 0 && !d.req.Operator {
		d.at.field("allow-private").reportf("only the operator can permit private addresses, with egress.private in a profile")
	}
	e.Private = slices.Concat(e.Private, parsePrefixes(d.at.field("allow-private"), d.req.AllowPrivate))
	return e
}

// restrictToProfile refuses each of the job's allow entries that the profile does not
// permit. The hosts bound to the job's credentials are always permitted. An entry that
// names one of those without a port is narrowed to port 443 in the list returned.
func (d decision) restrictToProfile(entries []plan.AllowEntry, bound []plan.Destination) []plan.AllowEntry {
	narrowed := slices.Clone(entries)
	profile := d.profile.Egress
	ceiling := slices.Concat(profile.Ceiling, bound)
	for i, allowed := range entries {
		if allowed.IsFallback() { // the profile permits its credential, and its deny list applies to each request
			continue
		}
		if j := slices.IndexFunc(profile.Deny, allowed.To.FullyDeniedBy); j >= 0 {
			d.origin(allowed).reportf("%s is denied by %q in profile %q. The operator can change that", allowed, profile.Deny[j], profile.Name)
			continue
		}
		if allowed.To.Within(ceiling) {
			continue
		}
		if https := allowed.To.WithDefaultHTTPSPort(); https.Within(bound) {
			narrowed[i].To = https
			continue
		}
		d.refuse(d.origin(allowed), allowed.String(), "egress.allow", message.List(profile.Ceiling))
	}
	return narrowed
}

// origin finds the place in the job that brought an allow entry.
func (d decision) origin(allowed plan.AllowEntry) location {
	egress, spec := d.at.field("egress"), orZero(d.req.Spec.Egress)
	for at, entry := range each(egress.field("allow"), spec.Allow) {
		if entries, _ := expand(entry); slices.Contains(entries, allowed) || len(entries) > 0 && allowed.From != "" && entries[0].From == allowed.From {
			return at
		}
	}
	for at, rule := range each(egress.field("rule"), spec.Rules) {
		if rule.parse(newRootLocation().field("rule")).Host == allowed.To {
			return at.field("host").withValue(rule.Host)
		}
	}
	for at, name := range each(d.at.field("credentials"), d.req.Spec.Credentials) {
		if allowed.From == "credential "+strings.TrimSpace(name) {
			return at
		}
	}
	if allowed.From == plan.FromWorkspace {
		return d.at.field("workspace").field("git")
	}
	return egress.field("allow")
}
