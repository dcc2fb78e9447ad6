package policy

import (
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// parseRegistries reads a list of registries, and spells each as references do.
func parseRegistries(at report, entries []string) (registries []string) {
	for at, entry := range each(at, entries) {
		name := strings.TrimSuffix(strings.TrimPrefix(keyword(entry), "https://"), "/")
		registry, rest := splitRegistry(name + "/a/b")
		if _, ok := registryHost(registry); !ok || rest != "a/b" {
			at.addf(`%s is not a registry: write its host and any port, such as "ghcr.io", and narrow it with images`, message.Quote(entry))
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
	return img.scheme == "" && (!d.req.Operator || d.req.ForeignImage) && d.profile.Name != "" && !slices.Contains(d.profile.RegistryLogins, img.registry)
}
