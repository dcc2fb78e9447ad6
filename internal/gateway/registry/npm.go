package registry

import (
	"bufio"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/mod/semver"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	jsonType        = "application/json"
	abbreviatedType = "application/vnd.npm.install-v1+json"

	npmName = `((?:@[\w.~-]+/)?[\w.~!*'()-]+)`
)

var (
	npmPackument   = lazy.Regexp(`^` + npmName + `(?:/([\w.+-]+))?/?$`)
	npmTarball     = lazy.Regexp(`^` + npmName + `/-/(?:@[\w.~-]+/)?([^/]+)\.tgz$`)
	npmTags        = lazy.Regexp(`^-/package/` + npmName + `/dist-tags$`)
	npmAttestation = lazy.Regexp(`^-/npm/v1/attestations/` + npmName + `@([\w.+-]+)$`)

	// abbreviatedFields are those of a manifest that an installer needs.
	abbreviatedFields = []string{
		"name", "version", "deprecated", "dependencies", "acceptDependencies", "optionalDependencies", "devDependencies",
		"bundleDependencies", "bundledDependencies", "peerDependencies", "peerDependenciesMeta", "bin", "directories", "dist",
		"engines", "_hasShrinkwrap", "hasInstallScript", "funding", "cpu", "os", "libc",
	}
	// hoistedFields are those that a packument repeats from its latest version.
	hoistedFields = []string{
		"author", "bugs", "contributors", "description", "homepage", "keywords", "license", "maintainers", "readme", "readmeFilename", "repository",
	}
)

// An npmPackage is a name in one registry.
type npmPackage struct {
	registry plan.Registry
	name     string
}

func routeNPM(reg plan.Registry, rest string) (route, bool) {
	if slices.Contains([]string{"-/ping", "-/whoami", "-/npm/v1/keys"}, rest) {
		return route{}, true
	}
	if m := npmTags().FindStringSubmatch(rest); m != nil {
		return route{answer: npmPackage{reg, m[1]}.answerTags}, true
	}
	if m := npmAttestation().FindStringSubmatch(rest); m != nil {
		return route{check: npmPackage{reg, m[1]}.check(m[2])}, true
	}
	if m := npmTarball().FindStringSubmatch(rest); m != nil {
		version, ok := strings.CutPrefix(m[2], path.Base(m[1])+"-")
		return route{download: summary.Package{Ecosystem: string(plan.NPM), Name: m[1], Version: version}, check: npmPackage{reg, m[1]}.check(version)}, ok
	}
	m := npmPackument().FindStringSubmatch(rest)
	if m == nil || m[1] == "-" {
		return route{}, false
	}
	p := npmPackage{reg, m[1]}
	if m[2] == "" {
		return route{answer: p.answerPackument}, true
	}
	return route{answer: func(q *query) error { return p.answerVersion(q, m[2]) }}, true
}

func (p npmPackage) key(version string) string {
	return p.registry.String() + " " + p.name + "@" + version
}

func (p npmPackage) check(version string) func(*query) error {
	return func(q *query) error {
		published, known := q.recall(p.key(version))
		if known {
			return q.admit(p.name+"@"+version, published)
		}
		return q.work(func() error {
			h, err := p.fetch(q, io.Discard)
			if err != nil {
				return err
			}
			return q.admit(p.name+"@"+version, h.dates[version])
		})
	}
}

// A history is what a packument says of its versions, without their manifests.
type history struct {
	dates map[string]time.Time // of every version that has one, unpublished ones too
	early []string             // the versions that can be installed, lowest first
	tags  map[string]string    // as they are now
}

// fetch reads the full packument, since an abbreviated one has no dates, and copies it to w.
func (p npmPackage) fetch(q *query, w io.Writer) (h history, err error) {
	u := below(p.registry, p.name)
	u.RawPath = p.registry.URL().EscapedPath() + "/" + strings.Replace(p.name, "/", "%2f", 1)
	err = q.fetch(q.Context(), u, jsonType, func(d document) error {
		h, err = readHistory(io.TeeReader(d, w))
		return err
	})
	for version, published := range h.dates {
		q.remember(p.key(version), published)
	}
	h.early = slices.DeleteFunc(h.early, func(version string) bool { return !q.isEarly(h.dates[version]) })
	slices.SortFunc(h.early, compareSemver)
	return h, err
}

// readHistory lists all versions as early.
func readHistory(packument io.Reader) (history, error) {
	h, in := history{dates: map[string]time.Time{}}, newWalker(packument)
	eachVersion := func(note func(version string, value json.RawMessage)) error {
		var value json.RawMessage
		return in.members(func(version string) error {
			if max(len(h.dates), len(h.early)) >= maxReleases {
				return errTooManyReleases
			}
			err := in.decode(&value)
			if len(version) <= maxVersion {
				note(version, value)
			}
			return err
		})
	}
	err := in.members(func(key string) error {
		switch key {
		case "dist-tags":
			return in.decode(&h.tags)
		case "versions":
			return eachVersion(func(version string, _ json.RawMessage) { h.early = append(h.early, version) })
		case "time":
			return eachVersion(func(version string, value json.RawMessage) {
				h.dates[version] = parseTime(strings.Trim(string(value), `"`))
			})
		}
		return in.skip()
	})
	for _, key := range []string{"created", "modified", "unpublished"} {
		delete(h.dates, key)
	}
	return h, err
}

func compareSemver(a, b string) int { return cmp.Or(semver.Compare("v"+a, "v"+b), cmp.Compare(a, b)) }

// channel returns "" for a release, and for a pre-release the word that starts its suffix, such as "-beta".
func channel(version string) string {
	word, _, _ := strings.Cut(semver.Prerelease("v"+version), ".")
	if i := strings.IndexAny(word, "0123456789"); i >= 0 {
		return word[:i]
	}
	return word
}

// tagsThen returns the tags, with each that names a later version moved back. Registries keep
// no history of tags, so it goes to the highest early version of its channel that is not above it.
// One with no such version is dropped, but for latest.
func (h history) tagsThen() map[string]string {
	tags := map[string]string{}
	for tag, now := range h.tags {
		for _, version := range slices.Backward(h.early) {
			sameLine := tag == "latest" || channel(now) != "" || semver.Major("v"+version) == semver.Major("v"+now)
			if compareSemver(version, now) <= 0 && channel(version) == channel(now) && sameLine {
				tags[tag] = version
				break
			}
		}
	}
	if tags["latest"] == "" {
		tags["latest"] = h.early[len(h.early)-1]
		for _, version := range h.early {
			if channel(version) == "" {
				tags["latest"] = version
			}
		}
	}
	return tags
}

// A manifestWalk calls each with the manifest of every early version.
type manifestWalk func(each func(version string, manifest object)) error

// withPackument calls use if the package has an early version.
func (p npmPackage) withPackument(q *query, use func(history, manifestWalk) error) error {
	packument := &spool{client: q.client}
	defer packument.close()
	var h history
	err := packument.fill(func(w *bufio.Writer) (err error) {
		h, err = p.fetch(q, w)
		return err
	})
	if err != nil {
		return err
	}
	if len(h.early) == 0 {
		var first time.Time
		for _, published := range h.dates {
			first = earlier(first, published)
		}
		return q.absent(p.name, first)
	}
	return use(h, func(each func(string, object)) error {
		in := newWalker(packument.open())
		return in.members(func(key string) error {
			if key != "versions" {
				return in.skip()
			}
			return in.members(func(version string) error {
				if !q.isEarly(h.dates[version]) {
					return in.skip()
				}
				var manifest object
				if err := in.decode(&manifest); err != nil {
					return err
				}
				// Some registries keep tarballs at paths that do not name the version.
				if tarball, err := p.registry.URL().Parse(member[string](member[object](manifest, "dist"), "tarball")); err == nil && !strings.Contains(tarball.Path, "/-/") {
					q.remember(fileKey(tarball), h.dates[version])
				}
				each(version, manifest)
				return nil
			})
		})
	})
}

func (p npmPackage) answerPackument(q *query) error {
	accept, contentType := q.Header.Values("Accept"), jsonType
	abbreviated := quality(accept, abbreviatedType) > 0 && quality(accept, abbreviatedType) >= quality(accept, jsonType)
	if abbreviated {
		contentType = abbreviatedType
	}
	return p.withPackument(q, func(h history, manifests manifestWalk) error {
		tags, times := h.tagsThen(), h.timesThen()
		rest := object{"name": encode(p.name), "dist-tags": encode(tags), "modified": encode(times["modified"])}
		if !abbreviated {
			rest = object{"name": encode(p.name), "dist-tags": encode(tags), "_id": encode(p.name), "time": encode(times)}
		}
		return q.respond(contentType, func(out *bufio.Writer) error {
			_, _ = out.WriteString(`{"versions":{`)
			versions := sequence{out: out}
			err := manifests(func(version string, manifest object) {
				if abbreviated {
					abbreviate(manifest)
				}
				versions.member(version, encode(manifest))
				if version == tags["latest"] {
					maps.DeleteFunc(manifest, func(key string, _ json.RawMessage) bool { return !slices.Contains(hoistedFields, key) })
					maps.Copy(rest, manifest)
				}
			})
			endObject(out, '}', rest)
			return err
		})
	})
}

// timesThen returns a packument's times, as if it had not changed since its last early version.
func (h history) timesThen() map[string]string {
	const layout = "2006-01-02T15:04:05.000Z"
	times := map[string]string{}
	for _, version := range h.early {
		times[version] = h.dates[version].UTC().Format(layout)
	}
	all := slices.Collect(maps.Values(times))
	times["created"], times["modified"] = slices.Min(all), slices.Max(all)
	return times
}

func abbreviate(manifest object) {
	scripts := member[object](manifest, "scripts")
	if scripts["preinstall"] != nil || scripts["install"] != nil || scripts["postinstall"] != nil {
		manifest["hasInstallScript"] = encode(true)
	}
	maps.DeleteFunc(manifest, func(key string, _ json.RawMessage) bool { return !slices.Contains(abbreviatedFields, key) })
}

func (p npmPackage) answerTags(q *query) error {
	return p.withPackument(q, func(h history, _ manifestWalk) error {
		q.respondWith(jsonType, encode(h.tagsThen()))
		return nil
	})
}

// answerVersion answers with the manifest of a version or a tag.
func (p npmPackage) answerVersion(q *query, asked string) error {
	return p.withPackument(q, func(h history, manifests manifestWalk) error {
		wanted := cmp.Or(h.tagsThen()[asked], h.tags[asked], asked)
		if !slices.Contains(h.early, wanted) {
			if published := h.dates[wanted]; !published.IsZero() && !q.isEarly(published) {
				return q.admit(p.name+"@"+asked, published)
			}
			return q.undated(p.name+"@"+asked, "the registry lists no such version or tag with a date")
		}
		return q.respond(jsonType, func(out *bufio.Writer) error {
			written := false
			return manifests(func(version string, manifest object) {
				if version == wanted && !written {
					written = true
					_, _ = out.Write(encode(manifest))
				}
			})
		})
	})
}
