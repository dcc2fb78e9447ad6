package policy

import (
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// presets name the hosts that each tool contacts in its default configuration.
var presets = map[string][]plan.Host{
	"@pypi":   {"pypi.org", "files.pythonhosted.org"},
	"@npm":    {"registry.npmjs.org", "registry.yarnpkg.com"},
	"@go":     {"proxy.golang.org", "sum.golang.org"},
	"@crates": {"crates.io", "index.crates.io", "static.crates.io"},
	"@debian": {"deb.debian.org", "security.debian.org"},
	"@ubuntu": {"archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com"},
	"@github": {
		"github.com", "api.github.com", "codeload.github.com", "raw.githubusercontent.com",
		"objects.githubusercontent.com", "release-assets.githubusercontent.com", "github-cloud.githubusercontent.com",
	},
}

// goArchives is where proxy.golang.org redirects for large modules
// (https://go.dev/issue/52908). Anybody can receive uploads on that host, so
// @go opens only this much of it.
var goArchives = plan.Rule{
	Host:    plan.DestinationOf("storage.googleapis.com").WithDefaultHTTPSPort(),
	Methods: []string{"GET", "HEAD"},
	Paths:   []string{"/proxy-golang-org-prod/**"},
}

// addPresetRules completes an allow list. A host that it opens in full stays so.
func addPresetRules(e *plan.Egress) {
	wanted := slices.ContainsFunc(e.Allow, func(allowed plan.AllowEntry) bool { return allowed.From == "@go" })
	open := slices.ContainsFunc(e.Allow, func(allowed plan.AllowEntry) bool { return allowed.To.Overlaps(goArchives.Host) })
	if wanted && !open {
		e.Allow = append(e.Allow, plan.AllowEntry{To: goArchives.Host, From: "@go"})
		e.Rules = append(e.Rules, goArchives)
	}
}

// expand reads one entry of a list, which may be a preset.
func expand(entry string) ([]plan.AllowEntry, error) {
	name := keyword(entry)
	if !strings.HasPrefix(name, "@") {
		d, err := plan.ParseDestination(entry)
		if err != nil {
			return nil, err
		}
		return []plan.AllowEntry{{To: d}}, nil
	}
	hosts, ok := presets[name]
	if !ok {
		return nil, fmt.Errorf("%s is not a preset: choose from %s", message.Quote(entry), message.List(names(presets)))
	}
	entries := make([]plan.AllowEntry, len(hosts))
	for i, host := range hosts {
		entries[i] = plan.AllowEntry{To: plan.DestinationOf(host), From: name}
	}
	return entries, nil
}
