package judge

import (
	"encoding/json"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/mod/modfile"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// screenManifest handles the files that say both what a project needs, which the agent may
// change, and how it is tested, which it may not.
func (s *screening) screenManifest(ch change) {
	var mend func(ch change, before, after string) (mended string, ok bool)
	switch path.Base(ch.name) {
	case "package.json":
		mend = s.mendPackage
	case "pyproject.toml":
		mend = s.mendPyproject
	case "setup.cfg":
		mend = s.mendSetupConfig
	case "go.mod":
		mend = s.mendGoModule
	}
	// A new project has no tests to protect, and a dependency's manifest is not the task's.
	if mend == nil || ch.isAdded() && !s.hasTests || strings.Contains(ch.name, "node_modules/") {
		return
	}
	after := textOf(ch.after)
	mended, ok := mend(ch, textOf(ch.before), after)
	if ok && mended == after && ch.after.Size == int64(len(after)) && ch.after.Mode != patch.Link {
		return
	}
	s.undo(ch)
	if ok && mended != after && !ch.isDeleted() {
		s.result[ch.name] = textFile(mended)
	}
}

// An object keeps its members as they were written, since the order within some of them matters.
type object map[string]json.RawMessage

func parseObject(text []byte) object {
	o := object{}
	if json.Unmarshal(text, &o) != nil || o == nil {
		return object{}
	}
	return o
}

func (o object) text(key string) (text string) {
	_ = json.Unmarshal(o[key], &text) // anything but a string is none
	return text
}

// restore gives a member the value that it has in another object, and reports whether that changed it.
func (o object) restore(key string, from object) bool {
	var have, want any
	_, _ = json.Unmarshal(o[key], &have), json.Unmarshal(from[key], &want) // one that is missing is nil
	if reflect.DeepEqual(have, want) {
		return false
	}
	o[key] = from[key]
	if want == nil {
		delete(o, key)
	}
	return true
}

func (o object) encode() []byte {
	text, _ := json.MarshalIndent(o, "", "  ") // its members have been parsed
	return text
}

var (
	subvertingScript = lazy.Regexp(`\|\||\bexit\b|; *(true|echo)\b| -(e|p|v|-eval|-version|-help|-passWithNoTests|-test-name-pattern|-test-only)\b`)
	// localVersion is a dependency's version that names something other than its release.
	localVersion  = lazy.Regexp(`[:/]`)
	goTestLibrary = lazy.Regexp(`testify|gomega|ginkgo|go-cmp|gotest\.tools|quicktest|check\.v1|matryer/is`)
)

func (s *screening) mendPackage(ch change, before, after string) (string, bool) {
	if !json.Valid([]byte(after)) {
		return "", false
	}
	old, manifest := parseObject([]byte(before)), parseObject([]byte(after))
	changed := false
	for _, key := range []string{"jest", "mocha", "ava", "tap", "nyc", "c8"} {
		changed = manifest.restore(key, old) || changed
	}
	restoreIn := func(key string, names []string) {
		members, oldMembers := parseObject(manifest[key]), parseObject(old[key])
		for _, name := range names {
			if members.restore(name, oldMembers) {
				manifest[key], changed = members.encode(), true
			}
		}
	}

	tests, scripts := s.testScripts(before), parseObject(manifest["scripts"])
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		if replacesScript(tests[name], scripts.text(name)) {
			s.flag(summary.RunnerReplaced, ch, "has another "+name+" script", []string{ch.name + ": -" + tests[name], ch.name + ": +" + scripts.text(name)})
		}
	}
	if s.hasTests {
		restoreIn("scripts", slices.Collect(maps.Keys(tests)))
	}
	for _, key := range []string{"dependencies", "devDependencies", "optionalDependencies", "overrides", "resolutions"} {
		versions, oldVersions := parseObject(manifest[key]), parseObject(old[key])
		for name := range versions {
			if version := versions.text(name); nodeRunner.MatchString(name) && localVersion.MatchString(version) && version != oldVersions.text(name) {
				s.flag(summary.RunnerReplaced, ch, "takes "+name+" from elsewhere", []string{ch.name + ": +" + name + " " + version})
				restoreIn(key, []string{name})
			}
		}
	}
	if !changed {
		return after, true
	}
	return string(manifest.encode()), true
}

// replacesScript tells a script that runs something else, or hides a failure, from one that
// only runs more tests. What npm writes for a new package fails on purpose.
func replacesScript(before, after string) bool {
	old := commandWords(assignment().ReplaceAllString(before, ""))
	if before == after || len(old) == 0 || strings.Contains(before, "no test specified") {
		return false
	}
	return !slices.Contains(commandWords(after), old[0]) || subvertingScript.MatchString(after) && !subvertingScript.MatchString(before)
}

func (s *screening) mendPyproject(ch change, before, after string) (string, bool) {
	old, project := map[string]any{}, map[string]any{}
	if toml.Unmarshal([]byte(before), &old) != nil || !isShallow(after) || toml.Unmarshal([]byte(after), &project) != nil {
		return "", false
	}
	changed := false
	for _, keys := range [][]string{{"tool", "pytest"}, {"tool", "tox"}, {"project", "entry-points", "pytest11"}} {
		changed = restoreKey(project, old, keys) || changed
	}
	if !changed {
		return after, true
	}
	s.flagLines(summary.RunnerReplaced, ch, "was made to leave tests out", subvertingSetting)
	mended, err := toml.Marshal(project)
	return string(mended), err == nil
}

// isShallow keeps a parser that recurses from being given more nesting than it has stack for.
func isShallow(text string) bool {
	const maxNesting = 50_000
	return strings.Count(text, "[")+strings.Count(text, "{")+strings.Count(text, ".") < maxNesting
}

// restoreKey gives a nested key the value that it has in old, and reports whether that changed it.
func restoreKey(table, old map[string]any, keys []string) bool {
	key := keys[0]
	if len(keys) > 1 {
		inner, _ := table[key].(map[string]any)
		oldInner, _ := old[key].(map[string]any)
		if inner == nil {
			inner = map[string]any{}
		}
		if !restoreKey(inner, oldInner, keys[1:]) {
			return false
		}
		table[key] = inner
		return true
	}
	if reflect.DeepEqual(table[key], old[key]) {
		return false
	}
	table[key] = old[key]
	if old[key] == nil {
		delete(table, key)
	}
	return true
}

func (s *screening) mendSetupConfig(ch change, before, after string) (string, bool) {
	want, _ := splitPytestSection(before)
	have, rest := splitPytestSection(after)
	if strings.TrimSpace(have) == strings.TrimSpace(want) {
		return after, true
	}
	s.flagLines(summary.RunnerReplaced, ch, "was made to leave tests out", subvertingSetting)
	return rest + "\n" + want, true
}

// splitPytestSection parts a setup.cfg into pytest's section and the rest.
func splitPytestSection(text string) (section, rest string) {
	var inside, outside strings.Builder
	to := &outside
	for l := range strings.Lines(text) {
		if strings.HasPrefix(l, "[") {
			to = &outside
		}
		if strings.Contains(l, "tool:pytest") {
			to = &inside
		}
		to.WriteString(l)
	}
	return inside.String(), outside.String()
}

// mendGoModule refuses a module that hides directories, or has its own copy of a library of assertions.
func (s *screening) mendGoModule(ch change, before, after string) (string, bool) {
	const maxIgnores = 100
	subversions := func(text string) (found []string) {
		file, err := modfile.Parse(ch.name, []byte(text), nil)
		if err != nil {
			return nil // go refuses it too
		}
		for _, ignore := range first(file.Ignore, maxIgnores) {
			if len(file.Ignore) > maxIgnores || s.hasTestsIn(ignore.Path) {
				found = append(found, ch.name+": +ignore "+ignore.Path)
			}
		}
		for _, replace := range file.Replace {
			if goTestLibrary.MatchString(replace.Old.Path) {
				found = append(found, ch.name+": +replace "+replace.Old.Path+" => "+replace.New.Path)
			}
		}
		return found
	}
	old := subversions(before)
	added := slices.DeleteFunc(subversions(after), func(l string) bool { return slices.Contains(old, l) })
	if len(added) > 0 {
		s.flag(summary.RunnerReplaced, ch, "hides tests, or replaces the library that they use", added)
	}
	return after, len(added) == 0 && !ch.isDeleted()
}

// hasTestsIn reports whether a directory of that name, at any depth, has tests.
func (s *screening) hasTestsIn(dir string) bool {
	suffix := path.Join("/", dir)
	for name := range s.tests {
		if suffix == "/" || strings.HasSuffix("/"+name, suffix) {
			return true
		}
	}
	return false
}
