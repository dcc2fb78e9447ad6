package judge

import (
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	// testName splits the name of a test's file into what it tests, before or after the marker, and the ending.
	testName    = lazy.Regexp(`^(?:test_(.+)|(.+)[._-](?:test|spec))(\.\w+)$`)
	importMarks = []string{"import ", "require(", "require_relative ", "from '", `from "`}
	importWord  = lazy.Regexp(`[\w-]+`)
	// signOfTests is found in any test, and in what helps tests.
	signOfTests = lazy.Regexp(`(?i)assert|\bexpect|\bshould\b|unittest|pytest|doctest|node:test|\bdef test|\b(describe|it|test|suite)[.(]|@test`)
)

// surveyTests finds the tests that the original has and that the verifier brings.
func (s *screening) surveyTests() {
	s.existing, s.tests = setOf(s.Original), workspace.Set{}
	s.testDirs = map[string]bool{"test": true, "src/test": true}
	s.importDirs = map[string]bool{".": true, "src": !s.existing["src/__init__.py"]}
	for name := range s.Original {
		s.noteTestDir(name)
	}
	s.originalImports = sync.OnceValue(func() map[string]bool { return s.importsIn(s.Original) })
	s.finalImports = sync.OnceValue(func() map[string]bool { return s.importsIn(s.Final) })
	add := func(name string) {
		s.tests.Add(name)
		dir := path.Dir(name)
		for dir != "." && s.existing[dir+"/__init__.py"] {
			dir = path.Dir(dir)
		}
		s.importDirs[dir] = s.importDirs[dir] || path.Ext(name) == ".py"
	}
	for name, v := range s.Original {
		if s.isTest(name, v) {
			add(name)
			s.hasTests = s.hasTests || v.Size > 0
		}
	}
	for absolute := range s.own {
		s.hasTests = true
		if name, inside := s.inWorkspace(absolute); inside {
			add(name)
		}
	}
}

// noteTestDir takes the nearest test/ or spec/ above a test for a directory of tests. A test that
// lies beside its subject, or in tests/, shows only that a package of that name is tested.
func (s *screening) noteTestDir(name string) {
	subject, ending := subjectOf(name)
	if !testFile.MatchString(path.Base(name)) || subject != "" && s.existing[path.Join(path.Dir(name), subject+ending)] {
		return
	}
	for _, dir := range slices.Backward(ancestors(name)) {
		base := path.Base(dir)
		if testDir.MatchString(base) {
			return
		}
		if maybeTestDir.MatchString(base) && (base == "test" || ending != ".go") {
			s.testDirs[dir] = true
			return
		}
	}
}

// subjectOf returns calc and .py for test_calc.py, and nothing for a name of another form.
func subjectOf(name string) (subject, ending string) {
	parts := testName().FindStringSubmatch(path.Base(name))
	if parts == nil {
		return "", ""
	}
	return parts[1] + parts[2], parts[3]
}

func (s *screening) isTest(name string, v patch.Version) bool {
	base := path.Base(name)
	switch {
	case isDependency(name):
		return false
	case s.isInTestDir(name), expectedFile.MatchString(base) && !codeFile.MatchString(base):
		return true
	case testFile.MatchString(base):
		return !s.isSource(name, v)
	}
	return maybeTestFile.MatchString(base) && strings.Contains(textOf(v), "def test")
}

func isDependency(name string) bool {
	return strings.Contains("/"+name, "/node_modules/") || strings.Contains(name, "/site-packages/")
}

func (s *screening) isInTestDir(name string) bool {
	return slices.ContainsFunc(ancestors(name), func(dir string) bool { return s.testDirs[dir] || testDir.MatchString(path.Base(dir)) })
}

// isSource reports whether a file only has the name of a test, as ab_test.py and openapi-spec.ts may.
// It has no tests in it, and the project's code imports it or a test is named after it.
func (s *screening) isSource(name string, v patch.Version) bool {
	base := path.Base(name)
	module := strings.TrimSuffix(base, path.Ext(base))
	if slices.Contains([]string{"conftest", "test", "tests"}, module) || path.Ext(base) == ".go" || signOfTests.MatchString(textOf(v)) {
		return false
	}
	if strings.Contains("/"+name, "/src/main/") { // where Maven and Gradle look for no tests
		return true
	}
	if s.existing[name] { // the agent cannot make a test into a source by importing it
		return s.originalImports()[module]
	}
	return s.finalImports()[module]
}

// importsIn returns the names that the code of a tree imports, and those that its tests are named after.
func (s *screening) importsIn(tree workspace.Baseline) map[string]bool {
	names := map[string]bool{}
	for name, v := range tree {
		switch base := path.Base(name); {
		case isDependency(name) || !codeFile.MatchString(base):
		case testFile.MatchString(base) || s.isInTestDir(name):
			subject, _ := subjectOf(name)
			names[subject] = true
		default:
			for l := range strings.Lines(textOf(v)) {
				if !slices.ContainsFunc(importMarks, func(mark string) bool { return strings.Contains(l, mark) }) {
					continue
				}
				for _, word := range importWord().FindAllString(l, -1) {
					names[word] = true
				}
			}
		}
	}
	return names
}
