package policy

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	dockerHub        = "docker.io"
	maxImageLength   = 4096
	anyRegistryImage = "**"
)

var (
	localSchemes = []string{"oci:", "docker-archive:", "dir:"}
	// The grammar of the OCI distribution specification, after the registry.
	referenceSyntax = lazy.Regexp(`^(` + plan.RepositorySegment + `(?:/` + plan.RepositorySegment + `)*)` +
		`(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?$`)
)

// An image is a reference in canonical form.
type image struct {
	scheme, path         string // of a local image
	registry, repository string // of any other
	tag, digest          string // with their : and @
	internal             bool   // the registry is plainly not on the internet
}

func (i image) String() string {
	if i.scheme != "" {
		return i.scheme + i.path + i.tag
	}
	return i.registry + "/" + i.repository + i.tag + i.digest
}

func parseImage(s string) (image, error) {
	ref := strings.TrimSpace(s)
	switch {
	case ref == "":
		return image{}, errors.New(`none is given: name one, such as "python:3.13-slim"`)
	case len(ref) > maxImageLength || message.Printable(ref) != ref:
		return image{}, fmt.Errorf("%s is too long or has an unprintable character", message.Quote(s))
	}
	if img, ok := parseLocal(ref); ok {
		if !path.IsAbs(img.path) {
			return image{}, fmt.Errorf("%s: the path must be absolute", message.Quote(s))
		}
		if canonical := img.String(); strings.TrimSpace(canonical) != canonical { // parsed again, it would name another path
			return image{}, fmt.Errorf("%s: the path cannot end in a space", message.Quote(s))
		}
		return img, nil
	}
	if plan.IsBuilt(ref) {
		return image{}, fmt.Errorf("%s is a built image, which can only be a task's own", message.Quote(s))
	}
	if _, rest, ok := strings.Cut(ref, "://"); ok {
		return image{}, fmt.Errorf("a reference is not a URL: write %s", message.Quote(rest))
	}
	registry, rest := splitRegistry(ref)
	m := referenceSyntax().FindStringSubmatch(rest)
	host, ok := registryHost(registry)
	if m == nil || !ok {
		return image{}, fmt.Errorf("%s is not a reference: write [REGISTRY/]NAME[:TAG][@sha256:DIGEST] with NAME in lower case, "+
			"or oci:DIR, docker-archive:FILE or dir:PATH", message.Quote(s))
	}
	img := image{registry: registry, repository: m[1], tag: m[2], digest: m[3], internal: isInternal(host)}
	if img.tag == "" && img.digest == "" {
		img.tag = ":latest"
	}
	return img, nil
}

// parseLocal reads a reference or a pattern that names a path on the host.
func parseLocal(ref string) (image, bool) {
	for _, scheme := range localSchemes {
		file, ok := strings.CutPrefix(ref, scheme)
		if !ok {
			continue
		}
		// The tag goes first, or cleaning would overlook the dots of /images/..:tag.
		var tag string
		if i := strings.Index(file, ":"); i >= 0 && scheme == "oci:" {
			file, tag = file[:i], file[i:]
		}
		return image{scheme: scheme, path: path.Clean(file), tag: tag}, true
	}
	return image{}, false
}

// splitRegistry applies Docker's defaults to a reference or a pattern.
func splitRegistry(ref string) (registry, rest string) {
	registry, rest, ok := strings.Cut(ref, "/")
	registry = strings.ToLower(registry)
	if !ok || !strings.ContainsAny(registry, ".:*") && registry != "localhost" {
		registry, rest = dockerHub, ref
	}
	if registry == "index.docker.io" || registry == "registry-1.docker.io" {
		registry = dockerHub
	}
	if registry == dockerHub && !strings.Contains(rest, "/") && rest != "**" {
		rest = "library/" + rest
	}
	return registry, rest
}

// registryHost insists on the canonical spelling, so that what a pattern matched
// is what gets dialled.
func registryHost(registry string) (plan.Host, bool) {
	name, port, hasPort := plan.SplitPorts(registry)
	if _, err := strconv.ParseUint(port, 10, 16); hasPort && err != nil {
		return "", false
	}
	host, err := plan.ParseHost(name)
	canonical := string(host)
	if strings.Contains(canonical, ":") {
		canonical = "[" + canonical + "]"
	}
	return host, err == nil && name == canonical
}

func withoutPort(registry string) string {
	name, _, _ := plan.SplitPorts(registry)
	return name
}

func isInternal(host plan.Host) bool {
	if addr, ok := host.Addr(); ok {
		return plan.SpecialKind(addr) != ""
	}
	name := string(host)
	return !strings.Contains(name, ".") ||
		slices.Contains([]string{".localhost", ".localdomain", ".local", ".internal"}, path.Ext(name))
}

// parseImagePattern puts a profile's pattern in the form of a canonical reference.
func parseImagePattern(s string) (string, error) {
	pattern := strings.TrimSpace(s)
	if pattern == "*" || pattern == anyRegistryImage {
		return anyRegistryImage, nil
	}
	if local, ok := parseLocal(pattern); ok {
		if !path.IsAbs(local.path) {
			return "", errors.New("the path must be absolute")
		}
		return local.String(), glob.Check(local.path)
	}
	if pattern == "" || strings.Contains(pattern, "//") || strings.HasSuffix(pattern, "/") || strings.Contains(pattern, " ") {
		return "", errors.New(`write a reference with optional wildcards, such as "ghcr.io/acme/**"`)
	}
	registry, rest := splitRegistry(pattern)
	if name, digest, ok := strings.Cut(rest, "@"); ok {
		name, _, _ = strings.Cut(name, ":")
		rest = name + "@" + digest
	}
	return registry + "/" + rest, glob.Check(pattern)
}

func (i image) matches(pattern string) bool {
	if p, local := parseLocal(pattern); local || i.scheme != "" {
		return p.scheme == i.scheme && glob.Match(p.path, i.path) && (p.tag == "" || glob.MatchSegment(p.tag, i.tag))
	}
	// The pull is made by root from the host's network, so no wildcard matches an internal registry.
	if registry, _, _ := strings.Cut(pattern, "/"); i.internal && withoutPort(registry) != withoutPort(i.registry) {
		return false
	}
	// A tag beside a digest is ignored, since the registry is never asked about it.
	name := i.registry + "/" + i.repository
	return glob.Match(pattern, name) || glob.Match(pattern, name+cmp.Or(i.digest, i.tag))
}

// parseRegistries reads a list of registries, and spells each as references do.
func parseRegistries(at location, entries []string) (registries []string) {
	for at, entry := range each(at, entries) {
		name := strings.TrimSuffix(strings.TrimPrefix(keyword(entry), "https://"), "/")
		registry, rest := splitRegistry(name + "/a/b")
		if _, ok := registryHost(registry); !ok || rest != "a/b" {
			at.reportf(`%s is not a registry: write its host and any port, such as "ghcr.io", and narrow it with images`, message.Quote(entry))
		}
		registries = append(registries, registry)
	}
	return registries
}

// canMatchDigest reports whether an image pattern can match a reference with a digest.
func canMatchDigest(pattern string) bool {
	_, local := parseLocal(pattern)
	_, name, _ := strings.Cut(pattern, "/")
	return !local && (strings.Contains(name, "@") || !strings.Contains(name, ":"))
}

// anonymous reports whether an image must be pulled without the host's login. The
// caller of `paddock run` uses a login of their own.
func (d decision) anonymous(img image) bool {
	return img.scheme == "" && (!d.req.Operator || d.req.ForeignImage) && !slices.Contains(d.profile.RegistryLogins, img.registry)
}

// IsLocalImage reports whether a reference names a path on the host.
func IsLocalImage(ref string) bool {
	_, local := parseLocal(ref)
	return local
}

// ImageAt returns a reference to one of a plan's images at a digest. It returns ref itself if
// that cannot take a digest, or if the profile permits only some of the repository's tags.
func (p *Policy) ImageAt(decided plan.Plan, ref, digest string) string {
	img, err := parseImage(ref)
	if err != nil || img.scheme != "" || img.digest != "" {
		return ref
	}
	img, err = parseImage(ref + "@" + digest)
	profile, hasProfile := p.profiles[decided.Profile]
	if err != nil || hasProfile && !slices.ContainsFunc(profile.Images, img.matches) || !hasProfile && decided.PolicyHash != p.hash {
		return ref
	}
	return img.String()
}

// AbsoluteImage resolves the path in a local image's reference. It returns any other
// reference as it is.
func AbsoluteImage(ref string) (string, error) {
	for _, scheme := range localSchemes {
		path, ok := strings.CutPrefix(ref, scheme)
		if !ok || path == "" {
			continue
		}
		path, err := filepath.Abs(path)
		if err != nil {
			return "", fmt.Errorf("resolve %s: %w", ref, err)
		}
		// The store follows no link to a directory, but these are the caller's own.
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		return scheme + path, nil
	}
	return ref, nil
}
