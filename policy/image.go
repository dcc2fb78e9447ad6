package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path"
	"regexp"
	"slices"
	"strings"
)

const (
	dockerHub         = "docker.io"
	maxImageLength    = 4096
	anyRegistryImage  = "**"
	repositorySegment = `[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*`
)

var (
	localSchemes = []string{"oci:", "docker-archive:", "dir:"}
	// The grammar of the OCI distribution specification, after the registry.
	referenceSyntax = regexp.MustCompile(`^(` + repositorySegment + `(?:/` + repositorySegment + `)*)` +
		`(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?$`)
)

// An image is a reference in canonical form.
type image struct {
	// A local image has these.
	scheme, path string
	// An image in a registry has these. The tag and digest keep their : and @.
	registry, repository, tag, digest string
	internal                          bool // the registry is plainly not on the internet
}

func (i image) String() string {
	if i.scheme != "" {
		return i.scheme + i.path
	}
	return i.registry + "/" + i.repository + i.tag + i.digest
}

func parseImage(s string) (image, error) {
	ref := strings.TrimSpace(s)
	switch {
	case ref == "":
		return image{}, errors.New(`none is given: name one, such as "python:3.13-slim"`)
	case len(ref) > maxImageLength || printable(ref) != ref:
		return image{}, fmt.Errorf("%s is too long or has an unprintable character", quote(s))
	}
	if scheme, file, ok := cutScheme(ref); ok {
		file, err := cleanImagePath(file)
		if err != nil {
			return image{}, fmt.Errorf("%s: %w", quote(s), err)
		}
		return image{scheme: scheme, path: file}, nil
	}
	if _, rest, ok := strings.Cut(ref, "://"); ok {
		return image{}, fmt.Errorf("a reference is not a URL: write %s", quote(rest))
	}
	registry, rest := splitRegistry(ref)
	m := referenceSyntax.FindStringSubmatch(rest)
	host, err := registryHost(registry)
	if m == nil || err != nil {
		return image{}, fmt.Errorf("%s is not a reference: write [REGISTRY/]NAME[:TAG][@sha256:DIGEST] with NAME in lower case, "+
			"or oci:DIR, docker-archive:FILE or dir:PATH", quote(s))
	}
	img := image{registry: registry, repository: m[1], tag: m[2], digest: m[3], internal: isInternal(host)}
	if img.tag == "" && img.digest == "" {
		img.tag = ":latest"
	}
	return img, nil
}

func cutScheme(ref string) (scheme, file string, ok bool) {
	for _, scheme := range localSchemes {
		if file, ok := strings.CutPrefix(ref, scheme); ok {
			return scheme, file, true
		}
	}
	return "", "", false
}

func cleanImagePath(file string) (string, error) {
	if !path.IsAbs(file) {
		return "", errors.New("the path must be absolute")
	}
	file = path.Clean(file)
	// Cleaning overlooks the dots of /images/..:tag, which become a parent
	// directory once the tag is cut off.
	for _, hidden := range []string{"/:", "/.:", "/..:", "/@", "/.@", "/..@"} {
		if strings.Contains(file, hidden) {
			return "", errors.New("a tag or digest must follow the name of a file or directory")
		}
	}
	return file, nil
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
func registryHost(registry string) (Host, error) {
	name := registry
	if h, port, err := net.SplitHostPort(registry); err == nil {
		if _, err := parsePorts(port); err != nil || strings.ContainsAny(port, "*-") {
			return "", errors.New("bad port")
		}
		name = h
	}
	host, err := parseHost(name)
	if err == nil && string(host) != strings.Trim(name, "[]") {
		err = errors.New("not canonical")
	}
	return host, err
}

func isInternal(host Host) bool {
	if addr, ok := host.Addr(); ok {
		return specialKind(addr) != ""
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
	if scheme, file, ok := cutScheme(pattern); ok {
		file, err := cleanImagePath(file)
		return scheme + file, cmp.Or(err, checkGlob(file))
	}
	if pattern == "" || strings.Contains(pattern, "//") || strings.HasSuffix(pattern, "/") || strings.Contains(pattern, " ") {
		return "", errors.New(`write a reference with optional wildcards, such as "ghcr.io/acme/**"`)
	}
	registry, rest := splitRegistry(pattern)
	if name, digest, ok := strings.Cut(rest, "@"); ok {
		name, _, _ = strings.Cut(name, ":")
		rest = name + "@" + digest
	}
	return registry + "/" + rest, checkGlob(pattern)
}

func (i image) matches(pattern string) bool {
	scheme, file, local := cutScheme(pattern)
	if local || i.scheme != "" {
		return scheme == i.scheme && matchGlob(file, i.path)
	}
	// The pull is made by root from the host's network, so no wildcard reaches inward.
	if i.internal && !strings.HasPrefix(pattern, i.registry+"/") {
		return false
	}
	// Beside a digest a tag is a comment: the registry is never asked about it.
	name := i.registry + "/" + i.repository
	return matchGlob(pattern, name) || matchGlob(pattern, name+cmp.Or(i.digest, i.tag))
}
