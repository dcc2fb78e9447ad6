package judge

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	// runsTests finds a test runner in the text of a script.
	runsTests = lazy.Regexp(`\b(py\.?test|unittest|nose2|tox|jest|vitest|_?mocha|ava|jasmine|rspec|bats|phpunit|ctest|` +
		`(go|cargo|npm|yarn|pnpm|make|mvn|gradlew?|dotnet)( run)? (test|check))\b| --test\b`)
	runsScripts = words(`npm yarn pnpm bun npm-run-all run-[sp] concurrently`)
	// startsProgram has the words that the name of a program or a script follows.
	startsProgram = words(`\. source exec if then else do ! time \$?\{?[A-Z_]+\}?`)
	assignment    = lazy.Regexp(`\b[A-Z_]+=\S*`)
	shebang       = lazy.Regexp(`^#!.*\b(ba|da|a|z|k)?sh\b`)
)

// surveyHarness finds what the verifier's command runs: itself, or through its own scripts,
// those of the workspace, package.json and the makefile.
func (s *screening) surveyHarness() {
	s.harness = map[string]bool{}
	byBase := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(s.Original)) {
		if !isDependency(name) {
			byBase[path.Base(name)] = append(byBase[path.Base(name)], name)
		}
	}
	followed := map[string]bool{}
	follow := func(script string) {
		if !followed[script] {
			followed[script] = true
			s.commands = append(s.commands, splitCommands(script)...)
		}
	}
	follow(strings.Join(s.Verifier.Command, " "))
	follow(strings.Join(s.Verifier.Grader, " "))
	for i := 0; i < len(s.commands); i++ {
		command := s.commands[i]
		for j, word := range command {
			absolute := resolve(s.workDir(), word)
			follow(s.own[absolute].script)
			names := byBase[path.Base(word)] // the script may have changed its directory
			if name, inside := s.inWorkspace(absolute); inside && s.existing[name] {
				names = []string{name}
			}
			for _, name := range names {
				if isRun(command[:j], word) && isHarness(name, s.Original[name]) {
					s.harness[name] = true
					follow(textOf(s.Original[name]))
				}
			}
			if word == "make" || word == "MAKE" {
				follow(s.testRecipes(command[j+1:], slices.Concat(byBase["Makefile"], byBase["makefile"], byBase["GNUmakefile"])))
			}
		}
		if i == len(s.commands)-1 {
			for _, name := range byBase["package.json"] {
				follow(strings.Join(slices.Sorted(maps.Values(s.testScripts(textOf(s.Original[name])))), "\n"))
			}
		}
	}
}

// isRun reports whether a word of a command is a script to run, given the words before it.
func isRun(before []string, word string) bool {
	for _, earlier := range slices.Backward(before) {
		if !strings.HasPrefix(earlier, "-") {
			program := path.Base(earlier)
			return strings.HasPrefix(word, "./") || path.Ext(word) == ".sh" || startsProgram.MatchString(earlier) ||
				shell.MatchString(program) || python.MatchString(program) || node.MatchString(program)
		}
	}
	return true
}

// isHarness tells a script that runs checks from a program that is being checked.
func isHarness(name string, v patch.Version) bool {
	if v.Mode != patch.Executable && !codeFile.MatchString(name) {
		return false
	}
	text := textOf(v)
	return harnessName.MatchString(notHarness().ReplaceAllString(path.Base(name), "")) || mentionIn(text).score ||
		isShellScript(name, text) && runsTests.MatchString(text)
}

func isShellScript(name, text string) bool {
	return path.Ext(name) == ".sh" || shebang.MatchString(text)
}

// testScripts returns the scripts of a package.json that run the verifier's tests, by name.
func (s *screening) testScripts(manifest string) map[string]string {
	scripts, found := parseObject(parseObject([]byte(manifest))["scripts"]), map[string]string{}
	pending := []string{"test"}
	addNamed := func(commands [][]string) {
		for _, command := range commands {
			if !slices.ContainsFunc(command, runsScripts.MatchString) {
				continue
			}
			for name := range scripts {
				isNamed := func(word string) bool {
					matches, _ := path.Match(strings.TrimPrefix(word, "npm:"), name) // a word that is no pattern names nothing
					return matches
				}
				if slices.ContainsFunc(command, isNamed) && (harnessName.MatchString(name) || runsTests.MatchString(scripts.text(name))) {
					pending = append(pending, name)
				}
			}
		}
	}
	addNamed(s.commands)
	for i := 0; i < len(pending); i++ {
		for _, name := range []string{"pre" + pending[i], pending[i], "post" + pending[i]} {
			if _, seen := found[name]; !seen {
				found[name] = scripts.text(name)
				addNamed(splitCommands(found[name]))
			}
		}
	}
	return found
}

// splitCommands splits text for a shell into its commands, and those into what may be names.
func splitCommands(text string) (commands [][]string) {
	text = strings.ReplaceAll(text, "\\\n", " ")
	for command := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune("\n;|&", r) }) {
		if names := commandWords(command); len(names) > 0 && !strings.HasPrefix(names[0], "#") {
			commands = append(commands, names)
		}
	}
	return commands
}

// commandWords splits text for a shell into what may be names.
func commandWords(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\r\n;|&<>()\"'`=", r) })
}
