//go:build e2e

package manual_test

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

var (
	subcommands = regexp.MustCompile(`(?s)\nAvailable Commands:\n(.*?\n)\n`)
	flagInHelp  = regexp.MustCompile(`(?m)^  (?:-\w,|   ) (--[\w-]+)`)
	flagInText  = regexp.MustCompile(`--[a-z][\w-]*`)
)

// commands returns the flags of the command that path names, or else of each one below it.
func commands(t *testing.T, path ...string) map[string][]string {
	help := target.Run(t, target.Command(t, slices.Concat([]string{testbed.Paddock(t)}, path, []string{"--help"})...)).Want(0).Stdout
	all := map[string][]string{}
	if below := subcommands.FindStringSubmatch(help); below != nil {
		for line := range strings.Lines(below[1]) {
			if name := strings.Fields(line)[0]; name != "help" {
				maps.Copy(all, commands(t, append(path, name)...))
			}
		}
		return all
	}
	name := strings.Join(path, " ")
	for _, flag := range flagInHelp.FindAllStringSubmatch(help, -1) {
		all[name] = append(all[name], flag[1])
	}
	return all
}

func TestCommandsAndFlags(t *testing.T) {
	m, offered := pages(t), commands(t)

	t.Run("cli.md has them all, and no others", func(t *testing.T) {
		_, reference, _ := strings.Cut(m.Page("cli").Prose, "## paddock run\n")
		run, others, _ := strings.Cut(reference, "## The other commands' flags\n")
		for command, flags := range offered {
			row := run
			if command != "run" {
				row = regexp.MustCompile("(?m)^\\| [^|]*`" + command + "`[^|]* \\|.*").FindString(others)
				for _, flag := range flagInText.FindAllString(row, -1) {
					if !slices.Contains(flags, flag) {
						t.Errorf("%s has no %s", command, flag)
					}
				}
			}
			if row == "" {
				t.Errorf("%s is missing", command)
			} else if strings.Contains(row, "; as `run`") {
				row += run
			}
			listed := append(flagInText.FindAllString(row, -1), "--help", "--state-dir", "--namespace", "--nomad")
			for _, flag := range flags {
				if !slices.Contains(listed, flag) {
					t.Errorf("%s %s is missing", command, flag)
				}
			}
		}
	})

	t.Run("those that the prose names exist", func(t *testing.T) {
		mention := regexp.MustCompile("`(?:sudo )?(?:bin/)?paddock ([a-z][^`]*)`")
		for _, page := range m {
			for _, line := range mention.FindAllStringSubmatch(page.Prose, -1) {
				words, _, _ := strings.Cut(line[1], " -- ")
				if !isCommand(offered, words) && words != "record seal 1" { // which is what a seal signs
					t.Errorf("%s.md has %s, which is no command, or has a flag that the command lacks", page.Name, line[0])
				}
			}
		}
	})
}

// isCommand reports whether words are a command with its own flags, or a group of commands.
func isCommand(offered map[string][]string, words string) bool {
	for command, flags := range offered {
		if strings.HasPrefix(words+" ", command+" ") || strings.HasPrefix(command, words+" ") {
			return !slices.ContainsFunc(flagInText.FindAllString(words, -1), func(f string) bool { return !slices.Contains(flags, f) })
		}
	}
	return false
}
