package registry

import (
	"bufio"
	"cmp"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var (
	pySimplePath = lazy.Regexp(`^([A-Za-z\d][\w.-]*)(?:/|/index\.html)?$`)
	pyJSONPath   = lazy.Regexp(`^([A-Za-z\d][\w.-]*)(?:/([A-Za-z\d][\w.!+-]*))?/json/?$`)
	// pyCompanion matches what is added to the URL of a file for its metadata or signature.
	pyCompanion = lazy.Regexp(`\.(metadata|asc|provenance)$`)
)

// A pyProject is a project in one index.
type pyProject struct {
	index plan.Registry
	name  string
}

// jsonAPI returns where the JSON API is, which is beside the simple one.
func jsonAPI(index plan.Registry) plan.Registry {
	index.Path = path.Join("/", index.Path, "../pypi")
	return index
}

func routePyPI(index plan.Registry, whole string) (route, bool) {
	rest, inside := strings.CutPrefix(whole, jsonAPI(index).Path+"/")
	if m := pyJSONPath().FindStringSubmatch(rest); inside && m != nil {
		p := pyProject{index, normalizeProject(m[1])}
		if m[2] == "" {
			return route{answer: p.answerProject}, true
		}
		return route{answer: func(q *query) error { return p.answerRelease(q, m[2]) }}, true
	}
	rest, inside = strings.CutPrefix(whole, index.Path+"/")
	_, _, isFile := parseDistribution(pyCompanion().ReplaceAllString(rest, ""))
	if m := pySimplePath().FindStringSubmatch(rest); inside && m != nil && !isFile {
		return route{answer: pyProject{index, normalizeProject(m[1])}.answerSimple}, true
	}
	return route{}, false
}

func routePyPIFile(whole string) (route, bool) {
	filename := pyCompanion().ReplaceAllString(path.Base(whole), "")
	name, version, ok := parseDistribution(filename)
	if !ok || strings.HasSuffix(whole, "/") {
		return route{}, false
	}
	found := route{check: func(q *query) error { return q.checkPyPIFile(name, filename) }}
	if filename == path.Base(whole) {
		found.download = summary.Package{Ecosystem: string(plan.PyPI), Name: name, Version: version}
	}
	return found, true
}

// fileKey identifies a file that an index lists, together with its companions. PyPI never
// reuses a file's name, and redirects from older paths that end in it.
func fileKey(u *url.URL) string {
	host, file := strings.ToLower(u.Hostname()), pyCompanion().ReplaceAllString(u.Path, "")
	if (host == "files.pythonhosted.org" || host == "pypi.org") && strings.HasPrefix(file, "/packages/") {
		return file[strings.LastIndex(file, "/")+1:]
	}
	return host + file
}

// checkPyPIFile goes by the date of the file itself, since an old release can be given a new file.
func (q *query) checkPyPIFile(project, filename string) error {
	key := fileKey(q.location())
	if published, known := q.recall(key); known {
		return q.admit(filename, published)
	}
	// The name of a mirror's private project is not sent to other indexes.
	indexes := q.allowed(plan.PyPI)
	if !slices.ContainsFunc(q.egress.RegistriesAt(q.Target), func(reg plan.Registry) bool { return reg.Kind == plan.PyPIFiles }) {
		indexes = slices.DeleteFunc(indexes, func(index plan.Registry) bool { return index.Host != q.Target.Host })
	} else if q.Target.Host != "files.pythonhosted.org" {
		indexes = slices.DeleteFunc(indexes, func(index plan.Registry) bool { return index.Host == "pypi.org" })
	}
	return q.work(func() error {
		return q.admitByAny(indexes, filename, func(index plan.Registry) (published time.Time, err error) {
			_, err = pyProject{index, project}.fetchSimple(q, func(f pyFile) {
				if fileKey(f.url) == key {
					published = f.published
				}
			})
			return published, err
		})
	})
}

// earlyUploads returns the early ones of a release's files in the JSON API, and the date of its first.
func (q *query) earlyUploads(files []object) (early []object, first time.Time) {
	for _, file := range files {
		published := parseTime(cmp.Or(member[string](file, "upload_time_iso_8601"), member[string](file, "upload_time")))
		first = earlier(first, published)
		if q.isEarly(published) {
			early = append(early, file)
		}
	}
	return early, first
}

// release returns what the JSON API said of a version. Advisories are left out, since they
// have no reliable dates and describe later fixes.
func (p pyProject) release(q *query, version string) (object, error) {
	var info object
	var files []object
	err := q.fetch(q.Context(), below(jsonAPI(p.index), p.name+"/"+version+"/json"), jsonType, func(d document) error {
		in := newWalker(d)
		return in.members(func(key string) error {
			switch key {
			case "info":
				return in.decode(&info)
			case "urls":
				return in.decode(&files)
			case "releases":
				return in.members(func(string) error { return in.skip() })
			}
			return in.skip()
		})
	})
	if err != nil {
		return nil, err
	}
	early, first := q.earlyUploads(files)
	return object{"info": encode(info), "urls": encode(early), "last_serial": encode(0), "vulnerabilities": encode([]object{})}, q.admit(p.name+" "+version, first)
}

func (p pyProject) answerRelease(q *query, version string) error {
	release, err := p.release(q, version)
	if err != nil {
		return err
	}
	return q.respond(jsonType, func(out *bufio.Writer) error {
		_, err := out.Write(encode(release))
		return err
	})
}

// answerProject lists the early releases, and describes the one that was then the latest.
func (p pyProject) answerProject(q *query) error {
	return q.respond(jsonType, func(out *bufio.Writer) error {
		_, _ = out.WriteString(`{"releases":{`)
		releases := sequence{out: out}
		var latest string
		var latestRank []int
		var first time.Time
		add := func(version string, files []object) {
			early, published := q.earlyUploads(files)
			first = earlier(first, published)
			if len(early) == 0 || !pyJSONPath.MatchString("a/"+version+"/json") {
				return
			}
			releases.member(version, encode(early))
			rank := append([]int{0}, pyRank(version)...)
			if !member[bool](early[0], "yanked") {
				rank[0] = 1
			}
			if slices.Compare(rank, latestRank) > 0 {
				latest, latestRank = version, rank
			}
		}
		err := q.fetch(q.Context(), below(jsonAPI(p.index), p.name+"/json"), jsonType, func(d document) error {
			in := newWalker(d)
			return in.members(func(key string) error {
				if key != "releases" {
					return in.skip()
				}
				return in.members(func(version string) error {
					var files []object
					err := in.decode(&files)
					add(version, files)
					return err
				})
			})
		})
		if err != nil {
			return err
		}
		if latest == "" {
			return q.absent(p.name, first)
		}
		rest, err := p.release(q, latest)
		if err == nil {
			endObject(out, '}', rest)
		}
		return err
	})
}
