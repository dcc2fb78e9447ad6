package registry

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/semver"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// infoRequests is how many versions of one list are dated at a time.
const infoRequests = 8

var (
	goPath     = lazy.Regexp(`^([^@]+)/(?:(@latest|@v/list)|@v/([^@]+)\.(info|mod|zip))$`)
	goSumDB    = lazy.Regexp(`^sumdb/[^/]+/(.*)$`)
	goLookup   = lazy.Regexp(`^lookup/([^@]+)@([^@/]+)$`)
	goTreeHash = lazy.Regexp(`^(supported|latest|tile/\d+/\d+/[\dx/.p]+)$`) // and not tile/8/data, which lists releases
)

// A goModule is a module in one proxy.
type goModule struct {
	proxy         plan.Registry
	path, escaped string
}

func routeGo(reg plan.Registry, rest string) (route, bool) {
	if m := goSumDB().FindStringSubmatch(rest); m != nil {
		return routeSumDB(m[1], func(*query) []plan.Registry { return []plan.Registry{reg} })
	}
	m := goPath().FindStringSubmatch(rest)
	if m == nil {
		return route{}, false
	}
	path, err := module.UnescapePath(m[1])
	if err != nil {
		return route{}, false
	}
	mod := goModule{reg, path, m[1]}
	switch m[2] {
	case "@latest":
		return route{answer: mod.answerLatest}, true
	case "@v/list":
		return route{answer: mod.answerList}, true
	}
	version, err := module.UnescapeVersion(m[3])
	if m[4] == "info" { // which also takes a branch or a commit
		return route{answer: func(q *query) error { return mod.answerInfo(q, version) }}, err == nil
	}
	found := route{check: func(q *query) error {
		return q.admitByAny([]plan.Registry{reg}, path+"@"+version, func(plan.Registry) (time.Time, error) { return mod.date(q.Context(), q, version) })
	}}
	if m[4] == "zip" {
		found.download = summary.Package{Ecosystem: string(plan.GoProxy), Name: path, Version: version}
	}
	// Any other name could move between the check and the download.
	return found, err == nil && isCanonical(version)
}

func isCanonical(version string) bool {
	return version != "" && len(version) <= maxVersion && module.CanonicalVersion(version) == version
}

func (q *query) goProxies() []plan.Registry { return q.allowed(plan.GoProxy) }

// routeSumDB lets the tree's hashes through, which clients need as they are, and the checksums of early versions.
func routeSumDB(rest string, proxies func(*query) []plan.Registry) (route, bool) {
	m := goLookup().FindStringSubmatch(rest)
	if m == nil {
		return route{}, goTreeHash.MatchString(rest)
	}
	path, pathErr := module.UnescapePath(m[1])
	version, versionErr := module.UnescapeVersion(m[2])
	return route{check: func(q *query) error {
		return q.admitByAny(proxies(q), path+"@"+version, func(proxy plan.Registry) (time.Time, error) {
			return goModule{proxy, path, m[1]}.date(q.Context(), q, version)
		})
	}}, pathErr == nil && versionErr == nil && isCanonical(version)
}

// A goInfo describes one version. Its time is that of the commit.
type goInfo struct {
	fields  object
	version string
	time    time.Time
}

func (m goModule) key(version string) string { return m.proxy.String() + " " + m.path + "@" + version }

func (m goModule) fetchInfo(ctx context.Context, q *query, path string) (info goInfo, err error) {
	const maxInfo = 16 << 10
	err = q.fetch(ctx, below(m.proxy, m.escaped+"/"+path), jsonType, func(d document) error {
		return newWalker(io.LimitReader(d, maxInfo)).decode(&info.fields)
	})
	if err != nil {
		return info, err
	}
	info.version, info.time = member[string](info.fields, "Version"), parseTime(member[string](info.fields, "Time"))
	if committed, err := module.PseudoVersionTime(info.version); err == nil && committed.After(info.time) {
		info.time = committed
	}
	q.remember(m.key(info.version), info.time)
	return info, nil
}

// info describes a version, a branch or a commit.
func (m goModule) info(ctx context.Context, q *query, revision string) (goInfo, error) {
	escaped, err := module.EscapeVersion(revision)
	if err != nil {
		return goInfo{}, formatError(err.Error())
	}
	return m.fetchInfo(ctx, q, "@v/"+escaped+".info")
}

// date returns the time of a canonical version, or zero if the proxy gives none.
func (m goModule) date(ctx context.Context, q *query, version string) (time.Time, error) {
	if published, known := q.recall(m.key(version)); known {
		return published, nil
	}
	info, err := m.info(ctx, q, version)
	if err != nil || info.version != version {
		return time.Time{}, err
	}
	return info.time, nil
}

func (m goModule) answerInfo(q *query, revision string) error {
	info, err := m.info(q.Context(), q, revision)
	if err != nil {
		return err
	}
	q.respondWith(jsonType, encode(info.fields))
	return q.admit(m.path+"@"+revision, info.time)
}

// earlyVersions returns the early ones of the listed versions, lowest first. Each takes a request to date.
func (m goModule) earlyVersions(q *query) (versions []string, err error) {
	err = q.fetch(q.Context(), below(m.proxy, m.escaped+"/@v/list"), "text/plain", func(d document) error {
		const maxList = 1 << 20
		text, err := io.ReadAll(io.LimitReader(d, maxList))
		if len(text) == maxList {
			return errTooManyReleases
		}
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 0 && isCanonical(fields[0]) {
				versions = append(versions, fields[0])
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	group, ctx := errgroup.WithContext(q.Context())
	group.SetLimit(infoRequests)
	for i, version := range versions {
		group.Go(func() error {
			published, err := m.date(ctx, q, version)
			if !q.isEarly(published) {
				versions[i] = ""
			}
			if isGone(err) { // proxies list tags that are not valid modules
				return nil
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	versions = slices.DeleteFunc(versions, func(version string) bool { return version == "" })
	semver.Sort(versions)
	return versions, nil
}

func isGone(err error) bool {
	failed, ok := errors.AsType[*statusError](err)
	return ok && (failed.status == http.StatusNotFound || failed.status == http.StatusGone)
}

func (m goModule) answerList(q *query) error {
	versions, err := m.earlyVersions(q)
	q.respondWith("text/plain; charset=utf-8", []byte(strings.Join(append(versions, ""), "\n")))
	return err
}

// answerLatest gives the proxy's own answer if that is early, and otherwise the highest early
// release or pre-release. A proxy cannot say which commit was the last at some time.
func (m goModule) answerLatest(q *query) error {
	latest, err := m.fetchInfo(q.Context(), q, "@latest")
	if err != nil {
		return err
	}
	if q.isEarly(latest.time) {
		q.respondWith(jsonType, encode(latest.fields))
		return nil
	}
	versions, err := m.earlyVersions(q)
	if err != nil && !isGone(err) {
		return err
	}
	if len(versions) == 0 {
		return q.absent(m.path, latest.time)
	}
	best := versions[len(versions)-1]
	for _, version := range versions {
		if semver.Prerelease(version) == "" && (semver.Build(version) == "" || semver.Build(latest.version) != "") {
			best = version
		}
	}
	return m.answerInfo(q, best)
}
