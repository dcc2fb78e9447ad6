package policy

import (
	"cmp"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/pathrule"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var artifactsLimit = limit[plan.Size]{"artifacts", 256 * plan.MiB, 1, diskLimit.max}

// files fills in what enters and leaves the sandbox. It needs the plan's limits.
func (d decision) files(p *plan.Plan) {
	spec := d.req.Spec
	p.Workspace, p.Verifier = d.workspace(), d.verifier(p.Limits)
	for at, input := range each(d.at.field("input"), spec.Inputs) {
		p.Inputs = append(p.Inputs, plan.Input{
			Source:      d.source(at.field("source"), input.Source),
			Destination: parseDirectory(at.field("destination"), input.Destination),
		})
		if to := path.Clean(input.Destination); p.Workspace != nil && pathrule.Overlap(to, p.Workspace.Dir()) {
			at.field("destination").reportf(`%s overlaps the workspace: choose a place such as "/inputs/data"`, message.Quote(to))
		}
	}

	d.checkOverlaps(p)

	block := d.at.field("limits")
	asked := artifactsLimit.parse(block, orZero(spec.Limits).Artifacts, plan.ParseSize)
	if asked > p.Limits.Disk {
		block.field("artifacts").reportf("%s is more than the disk limit of %s", asked, p.Limits.Disk)
	}
	if len(spec.Artifacts) > 0 {
		p.Artifacts = &plan.Artifacts{
			Globs: parseArtifacts(d.at.field("artifacts"), spec.Artifacts),
			Limit: cmp.Or(asked, min(artifactsLimit.fallback, p.Limits.Disk)),
		}
	}
}

// checkOverlaps refuses mounts that would corrupt what leaves a sandbox. The patch misses
// files under a volume, and a write-back includes whatever else was copied into its mount.
func (d decision) checkOverlaps(p *plan.Plan) {
	var places []string
	for at, v := range each(d.at.field("volume"), p.Storage.NamedVolumes) {
		places = append(places, v.Path)
		if p.Workspace != nil && pathrule.Contains(v.Path, p.Workspace.Dir()) {
			at.field("path").reportf("%s covers the workspace, whose changes would be missing from the patch: choose another place", message.Quote(v.Path))
		}
	}
	for _, input := range p.Inputs {
		places = append(places, input.Destination)
	}
	for _, v := range p.HostVolumes {
		places = append(places, v.Destination)
	}
	for at, v := range each(d.at.field("volume_mount"), p.HostVolumes) {
		itself := slices.Index(places, v.Destination)
		for i, other := range places {
			if v.Writable && i != itself && pathrule.Overlap(other, v.Destination) {
				at.withValue(v.Destination).reportf("%s is written back, so it must not overlap the input or volume at %s", message.Quote(v.Destination), message.Quote(other))
			}
		}
	}
}

// checkFiles refuses malformed values, with no regard to any profile.
func (s Spec) checkFiles(at location) {
	if s.Workspace != nil {
		checkWorkspace(at.field("workspace"), *s.Workspace)
	}
	parseArtifacts(at.field("artifacts"), s.Artifacts)
	artifactsLimit.parse(at.field("limits"), orZero(s.Limits).Artifacts, plan.ParseSize)
	timeoutLimit.parse(at.field("verifier"), orZero(s.Verifier).Timeout, plan.ParseDuration)
}

func (d decision) workspace() *plan.Workspace {
	if d.req.Spec.Workspace == nil {
		return nil
	}
	at := d.at.field("workspace")
	w := checkWorkspace(at, *d.req.Spec.Workspace)
	if w.Local != "" {
		w.Local = d.source(at.field("local"), w.Local)
	}
	return &w
}

// checkWorkspace returns the workspace in its canonical form.
func checkWorkspace(at location, s plan.Workspace) plan.Workspace {
	w := plan.Workspace{Git: strings.TrimSpace(s.Git), Ref: strings.TrimSpace(s.Ref), Local: s.Local}
	if s.Path != "" {
		w.Path = parseDirectory(at.field("path"), s.Path)
	}
	switch {
	case countTrue(w.Git != "", w.Path != "", w.Local != "") != 1:
		at.reportf("set one of git (a repository's URL), path (a directory in the image) and local (a directory to copy)")
	case w.Git == "" && w.Ref != "":
		at.field("ref").reportf("a ref goes with git alone")
	case w.Git != "":
		fetchRule(at.field("git"), w)
	}
	if len(w.Ref) > 255 || message.Printable(w.Ref) != w.Ref || strings.ContainsAny(w.Ref, " ~^:?*[\\") {
		at.field("ref").reportf("%s is not the name of a branch or tag, or a commit's full hash", message.Quote(w.Ref))
	}
	return w
}

// sshRemote matches git's ways to name a repository over SSH.
var sshRemote = lazy.Regexp(`^(?:(?:git\+)?ssh://|[\w.-]+@[\w.-]+:)`)

// fetchRule returns the requests that fetching the repository takes. The URL is never
// quoted, since it may hold a password.
func fetchRule(at location, w plan.Workspace) plan.Rule {
	u, err := url.Parse(w.Git)
	switch {
	case sshRemote.MatchString(w.Git):
		at.reportf(`a workspace is fetched over HTTPS, not SSH: write an HTTPS URL, such as "https://github.com/acme/app", or have the command run git clone with an SSH credential`)
	case err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" || strings.Trim(u.Path, "/") == "":
		at.reportf(`write an HTTPS URL, such as "https://github.com/acme/app"`)
	case u.User != nil || u.RawQuery != "" || u.Fragment != "" || strings.Contains(u.Path, "*"):
		at.reportf("the URL must have no user, password, query, fragment or wildcard: a private repository takes a credential, and a branch goes in ref")
	default:
		host := u.Host
		if u.Port() == "" {
			host += map[string]string{"https": ":443", "http": ":80"}[u.Scheme]
		}
		repo := strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), ".git")
		return RuleSpec{Host: host, Methods: []string{"GET", "POST"}, Paths: []string{
			repo + "/info/refs", repo + "/git-upload-pack", repo + ".git/info/refs", repo + ".git/git-upload-pack",
			repo + ".git/info/lfs/objects/*", repo + ".git/gitlab-lfs/objects/*",
		}}.parse(at)
	}
	return plan.Rule{}
}

// allowFetch opens the repository's host for fetching that repository and nothing
// else, unless the job has opened it already. The profile must still permit the host.
func (d decision) allowFetch(e *plan.Egress) {
	w := checkWorkspace(newRootLocation(), orZero(d.req.Spec.Workspace))
	rule := fetchRule(newRootLocation(), w)
	if rule.Host == (plan.Destination{}) || e.Observe {
		return
	}
	if !rule.Host.Within(destinationsOf(e.Allow)) {
		e.Allow, e.Rules = append(e.Allow, plan.AllowEntry{To: rule.Host, From: plan.FromWorkspace}), append(e.Rules, rule)
	}
}

// source checks a path on the host. A job's author may name only what Nomad put in the
// task's directory for them.
func (d decision) source(at location, s string) string {
	source := path.Clean(s)
	top, _, _ := strings.Cut(source, "/")
	switch {
	case s == "" || message.Printable(s) != s:
		at.reportf("%s is not a path", message.Quote(s))
	case !d.req.Operator && slices.Contains([]string{"", ".", "..", "secrets", "private"}, top):
		at.reportf(`%s is not for a job to read: write a path in the task's directory, outside secrets/ and private/, such as "inputs/data"`, message.Quote(s))
	}
	return source
}

// parseDirectory checks a place in the sandbox that Paddock fills or watches.
func parseDirectory(at location, s string) string {
	at.report(pathrule.CheckDirectory(s))
	return path.Clean(s)
}

func parseArtifacts(at location, entries []string) (globs []string) {
	for at, entry := range each(at, entries) {
		pattern := path.Clean(strings.TrimSpace(entry))
		if strings.TrimSpace(entry) == "" || pathrule.Contains("..", pattern) || len(pattern) > 1024 || message.Printable(pattern) != pattern {
			at.reportf(`%s is not a glob: write one that is absolute or below the working directory, such as "out/**"`, message.Quote(entry))
		} else if err := glob.Check(pattern); err != nil {
			at.reportf("%s: %v", message.Quote(entry), err)
		}
		globs = append(globs, pattern)
	}
	return globs
}

// ParseWorkspace reads the short form of a workspace: image:PATH, URL[#REF] or a directory.
func ParseWorkspace(text string) *plan.Workspace {
	if path, ok := strings.CutPrefix(text, "image:"); ok {
		return &plan.Workspace{Path: path}
	}
	if strings.Contains(text, "://") || sshRemote.MatchString(text) {
		url, ref, _ := strings.Cut(text, "#")
		return &plan.Workspace{Git: url, Ref: ref}
	}
	return &plan.Workspace{Local: text}
}

func (d decision) verifier(limits plan.Limits) *plan.Verifier {
	spec, at := d.req.Spec.Verifier, d.at.field("verifier")
	if spec == nil {
		return nil
	}
	v := spec.Resolve(limits, func(setting string, err error) {
		place := at.field(setting)
		if setting == "timeout" {
			place = place.withValue(spec.Timeout)
		}
		place.report(err)
	})
	for at, entry := range each(at.field("files"), spec.Files) {
		file := ParseVerifierFile(entry)
		file.Source = d.source(at, file.Source)
		at.report(plan.CheckVerifierPath(file.Destination))
		if top, _, _ := strings.Cut(file.Source, "/"); top == "local" && !d.req.Operator {
			at.reportf(`%s is copied to /local, where the agent would see it: put it elsewhere in the task's directory, such as "tests"`, message.Quote(file.Source))
		}
		for _, input := range d.req.Spec.Inputs {
			if from := path.Clean(input.Source); pathrule.Overlap(from, file.Source) {
				at.reportf("%s overlaps the input %s, where the agent would see it", message.Quote(file.Source), message.Quote(from))
			}
		}
		v.Files = append(v.Files, file)
	}
	egress := EgressSpec{Allow: spec.Allow}.parse(at)
	v.Allow, v.Rules = egress.Allow, egress.Rules
	if profile := d.profile.Egress; profile != nil {
		for _, allowed := range v.Allow {
			if i := slices.IndexFunc(profile.Deny, allowed.To.FullyDeniedBy); i >= 0 {
				at.field("allow").reportf("%s is denied by %q in profile %q. The operator can change that", allowed, profile.Deny[i], profile.Name)
			} else if !allowed.To.Within(profile.Ceiling) {
				d.refuse(at.field("allow"), allowed.String(), "egress.allow", message.List(profile.Ceiling))
			}
		}
	}
	return &v
}

// ParseVerifierFile reads SOURCE[:DESTINATION]. With no destination a relative source
// keeps its path in the workspace, and any other its last name.
func ParseVerifierFile(entry string) plan.Input {
	source, destination, _ := strings.Cut(entry, ":")
	usual := path.Clean(source)
	if path.IsAbs(usual) || pathrule.Contains("..", usual) {
		usual = path.Base(usual)
	}
	return plan.Input{Source: source, Destination: path.Clean(cmp.Or(destination, usual))}
}
