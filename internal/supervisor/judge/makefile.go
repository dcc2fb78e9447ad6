package judge

import (
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	// makeRule matches a rule's targets, its prerequisites and its recipe.
	makeRule = lazy.Regexp(`(?m)^([^\s#:=][^\n:=]*):([^\n=]*)((?:\n\t.*)*)$`)
	// buildLine matches the lines that say what to compile: lists, the heads of rules, and calls of the compiler.
	buildLine = lazy.Regexp(`(?i)^\w*(src|source|obj|object|hdr|header|dep|lib|(c|cxx|ld)flag)s?\w* *[:+?]?=|^[^\s:=][^:=]*:[^=]*$|` +
		`^\t@?(\$[({](CC|CXX)[)}]|g?cc|[cg]\+\+|clang(\+\+)?) [^;|&]*$`)
	// buildWord has sources, libraries, and the options that cannot turn an assertion off.
	buildWord = words(`[\w/.-]+\.(c|cc|cpp|h|hpp|o):? -[lLIOW][\w/.=-]* -std=\S+ -pthread -g -c`)
)

// testRecipes returns the recipes that run tests, of the rules that make reaches with those arguments.
// It also notes that make runs tests, if it does.
func (s *screening) testRecipes(arguments, makefiles []string) string {
	s.makesTests = s.makesTests || slices.ContainsFunc(arguments, harnessName.MatchString)
	var recipes strings.Builder
	for _, name := range makefiles {
		rules := makeRule().FindAllStringSubmatch(strings.ReplaceAll(textOf(s.Original[name]), "\\\n", " "), -1)
		rules = slices.DeleteFunc(rules, func(rule []string) bool { return strings.HasPrefix(rule[1], ".") })
		goals := slices.DeleteFunc(slices.Clone(arguments), func(word string) bool { return strings.HasPrefix(word, "-") })
		if len(goals) == 0 && len(rules) > 0 {
			goals = strings.Fields(rules[0][1])
		}
		for i := 0; i < len(goals); i++ {
			for _, rule := range rules {
				if !slices.Contains(strings.Fields(rule[1]), goals[i]) || slices.Index(goals, goals[i]) < i {
					continue
				}
				goals = append(goals, strings.Fields(rule[2])...)
				if harnessName.MatchString(goals[i]) || runsTests.MatchString(rule[3]) {
					s.makesTests = true
					recipes.WriteString(strings.ReplaceAll(rule[3], "\t@", "\t"))
				}
			}
		}
	}
	return recipes.String()
}

// onlyChangesSources reports whether a makefile differs in nothing but which of the project's
// sources it compiles, and with what libraries. Any other line could decide what the tests do.
func onlyChangesSources(ch change) bool {
	rest := func(text string) (lines []string) {
		for l := range strings.SplitSeq(strings.ReplaceAll(text, "\\\n", " "), "\n") {
			kept := strings.Fields(l)
			if buildLine.MatchString(l) {
				kept = slices.DeleteFunc(kept, func(word string) bool { return buildWord.MatchString(word) && !harnessName.MatchString(word) })
			}
			isEmptyAddition := len(kept) == 2 && kept[1] == "+="
			if len(kept) > 0 && !strings.HasPrefix(kept[0], "#") && !isEmptyAddition {
				lines = append(lines, strings.Join(kept, " "))
			}
		}
		return lines
	}
	return ch.after.Mode == ch.before.Mode && ch.after.Size <= maxText && slices.Equal(rest(textOf(ch.before)), rest(textOf(ch.after)))
}
