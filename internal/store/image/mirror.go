package image

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// A Mirror is a registry that is asked for another registry's images.
type Mirror struct {
	of, at name.Registry
	prefix string // of its repositories' names, or empty
}

var mirrorSyntax = regexp.MustCompile(`^(?:https://)?([^/=@\s]+)/?\s*=\s*(?:https://)?([^/=@\s]+)((?:/[a-z0-9][a-z0-9._-]*)*)/?$`)

// ParseMirrors reads entries of the form REGISTRY=MIRROR[/PREFIX].
func ParseMirrors(entries ...string) ([]Mirror, error) {
	var mirrors []Mirror
	for _, entry := range entries {
		if strings.Contains(entry, "@") { // The entry is not quoted, since it may have a password.
			return nil, errors.New("a registry mirror cannot have a login in its address; run `docker login` for the mirror")
		}
		parts := mirrorSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(entry)))
		if parts == nil {
			return nil, fmt.Errorf(`%q is not a registry mirror: write REGISTRY=MIRROR[/PREFIX] with no http://, such as "docker.io=mirror.example.com"`, entry)
		}
		var registries [2]name.Registry
		for i, host := range parts[1:3] {
			registry, err := name.NewRegistry(host, nameOptions(host)...)
			if err != nil || strings.Contains(host, "*") || !strings.ContainsAny(host, ".:") && host != "localhost" {
				return nil, fmt.Errorf(`registry mirror %q: %q is not a host with a dot or a port, such as "docker.io"`, entry, host)
			}
			registries[i] = registry
		}
		mirrors = append(mirrors, Mirror{of: registries[0], at: registries[1], prefix: strings.TrimPrefix(parts[3], "/")})
	}
	return mirrors, nil
}

// mirrorsOf returns repo's name in each mirror of its registry, in order.
func (s *Store) mirrorsOf(repo name.Repository) []name.Repository {
	var repos []name.Repository
	for _, m := range s.Mirrors {
		if m.of.RegistryStr() == strings.ToLower(repo.RegistryStr()) {
			repos = append(repos, m.at.Repo(m.prefix, repo.RepositoryStr()))
		}
	}
	return repos
}
