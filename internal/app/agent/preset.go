// Package agent runs a coding agent on the user's repository, on this machine or on Nomad.
//
// A preset says how to install the agent and how to run it. A [Session] is an idle sandbox
// that has the agent and a copy of the repository. The caller runs the agent there as it would
// any other command, and reads a [Summary] from the record afterwards.
package agent

import (
	"embed"
	"fmt"
	"os"
	"strings"

	"github.com/paddock-sandbox/paddock/policy"
)

//go:embed presets/*.hcl
var presets embed.FS

// Names lists the presets that come with Paddock.
func Names() (names []string) {
	files, _ := presets.ReadDir("presets") // which is embedded
	for _, file := range files {
		names = append(names, strings.TrimSuffix(file.Name(), ".hcl"))
	}
	return names
}

// Source returns the text of a preset. A name with a dot or a slash is a file's. Any other is
// one of [Names], so that no file of a repository is ever taken for a preset unasked.
func Source(name string) ([]byte, error) {
	if strings.ContainsAny(name, "./") {
		text, err := policy.ReadFile(name)
		if err != nil {
			return nil, fmt.Errorf("read the preset: %w", err)
		}
		return text, nil
	}
	text, err := presets.ReadFile("presets/" + name + ".hcl")
	if err != nil {
		return nil, fmt.Errorf("there is no agent %q: choose from %s, or give the path of a preset", name, strings.Join(Names(), ", "))
	}
	return text, nil
}

// Load reads the preset that [Source] finds.
func Load(name string) (policy.AgentPreset, error) {
	text, err := Source(name)
	if err != nil {
		return policy.AgentPreset{}, err
	}
	return policy.ParseAgentPreset(name, text)
}

// CheckKeys says how to start again if this process is not root's, or lacks a variable
// from which one of the credentials is read. Args are paddock's, for that advice.
func CheckKeys(args string, rules *policy.Policy, credentials []string) error {
	var needed, missing []string
	for _, credential := range credentials {
		variable := rules.SourceVariable(credential)
		if variable == "" {
			continue
		}
		needed = append(needed, variable)
		if os.Getenv(variable) == "" {
			missing = append(missing, variable)
		}
	}
	command := "sudo paddock " + args
	if needed != nil {
		command = fmt.Sprintf("sudo --preserve-env=%s paddock %s", strings.Join(needed, ","), args)
	}
	unset := strings.Join(missing, " and ")
	switch {
	case missing != nil && os.Getenv("SUDO_USER") != "":
		return fmt.Errorf("there is no key in %s, which sudo drops unless it is told not to: export it, and run `%s`", unset, command)
	case missing != nil:
		return fmt.Errorf("there is no key in %s: export it, and run `%s`. The agent gets only a placeholder", unset, command)
	case os.Geteuid() != 0:
		return fmt.Errorf("a sandbox on this machine needs root: run `%s`, or add --nomad", command)
	}
	return nil
}
