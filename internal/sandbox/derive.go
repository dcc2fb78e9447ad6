package sandbox

import (
	"crypto/rand"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The places that sandboxes of other roles have in a task's record, and in their guests.
const (
	// SetupRecordDir is where, in a task's record, the set-up that it ran has its own.
	SetupRecordDir = "setup"
	// ResolverRecordDir is the same for the look-up of its workspace's ref.
	ResolverRecordDir = "resolver"
	// FetcherPath is where a sandbox gets the program that fetches a repository.
	FetcherPath = "/run/paddock/paddock-fetch"
	// ScorePath is where a verifier may write a number. It leaves as an artifact.
	ScorePath = "/run/paddock/verifier/score"
	// RewardPath is the same for one of Harbor's, whose reward is its verdict.
	RewardPath = "/logs/verifier/reward.txt"
	// RewardsPath is where one of Harbor's may write several rewards.
	RewardsPath = "/logs/verifier/reward.json"

	// ProbeDir has the probes that a verifier's Python and Node processes load.
	ProbeDir    = "/run/paddock/verifier/probe"
	PythonProbe = "sitecustomize.py"
	NodeProbe   = "probe.cjs"

	// labelSetupFor marks a set-up's sandbox with the ID of the task that waits for it.
	labelSetupFor = "paddock.setup_for"
)

// ScorePaths lists the files in which a verifier may give a score.
func ScorePaths() []string { return []string{ScorePath, RewardPath, RewardsPath} }

// derive returns the config of a sandbox that works for the task c. It starts from a whole
// copy and removes what only the task may have, so a new restriction applies to it too.
func (c Config) derive(role Role, id string, p plan.Plan) Config {
	c.ID, c.Role, c.Lifetime, c.Plan = id, role, Attached, p
	c.Labels, c.RecordDir, c.SaveAs, c.Kept = nil, "", nil, nil
	c.MoveName, c.Move = "", nil
	c.Files, c.Evidence, c.Ports, c.GroupPorts, c.Terminal = nil, "", nil, nil, nil
	return c
}

// ForSetup describes the sandbox that runs the task's set-up command. The caller names
// the result in SaveAs.
func (c Config) ForSetup() Config {
	setup := c.derive(Setup, NewID("setup"), c.Plan.ForSetup())
	setup.ExtraExcludedPaths = c.ExcludedPaths() // the task goes on with the set-up's workspace
	if c.RecordDir != "" {
		setup.RecordDir = filepath.Join(c.RecordDir, SetupRecordDir)
	}
	// The set-up keeps Nomad's labels, by which the node finds and removes it once the
	// allocation is gone, and its job's meta, under which it spends. With the task's other
	// labels it would be mistaken for the task.
	setup.Labels = map[string]string{labelSetupFor: c.ID}
	for name, value := range c.Labels {
		if strings.HasPrefix(name, "nomad.") || strings.HasPrefix(name, record.MetaPrefix) {
			setup.Labels[name] = value
		}
	}
	return setup
}

// ForResolve describes the sandbox that prints the commit which the ref of the task's git
// workspace names. It has the set-up's rules and credentials, and none of the task's files.
func (c Config) ForResolve() Config {
	resolver := c.ForSetup()
	resolver.ID, resolver.Role, resolver.Copies = NewID("resolve"), Resolver, nil
	if c.RecordDir != "" {
		resolver.RecordDir = filepath.Join(c.RecordDir, ResolverRecordDir)
	}
	p := &resolver.Plan
	p.Command = []string{FetcherPath, p.Workspace.Git, p.Workspace.Ref}
	p.Workspace, p.Inputs, p.HostVolumes, p.WorkDir = nil, nil, nil, "/"
	return resolver
}

// ForVerifier describes the sandbox in which v judges the baseline and the patch in the
// directory evidence. Workspace is the path of the task's workspace in its guest.
func (c Config) ForVerifier(v plan.Verifier, workspace, evidence, recordDir string) Config {
	if c.Pristine != nil {
		mounts := c.Image.Mounts // no agent can have changed them
		c.Image, c.Restore, c.From, c.Pristine = c.Pristine.Image, c.Pristine.Machine, nil, nil
		if c.Restore == "" { // saved memory keeps those that it has
			c.Image.Mounts = mounts
		}
		c.Plan.Storage.Snapshot = ""
	}
	p := c.Plan.ForVerifier(v)
	if p.Audit.Level == plan.AuditOff && c.Restore == "" { // saved memory keeps the level that it has
		p.Audit.Level = plan.AuditStandard
	}
	p.Workspace = &plan.Workspace{Path: workspace}
	p.Artifacts = &plan.Artifacts{Globs: ScorePaths(), Limit: 64 * plan.KiB}
	p.Env["PADDOCK_SCORE"] = ScorePath
	p.Env["PYTHONPATH"] = strings.TrimSuffix(ProbeDir+":"+c.variable("PYTHONPATH"), ":")
	p.Env["NODE_OPTIONS"] = strings.TrimSpace("--require " + path.Join(ProbeDir, NodeProbe) + " " + c.variable("NODE_OPTIONS"))

	verifier := c.derive(Verifier, c.verifierPrefix()+strings.ToLower(rand.Text()[:6]), p)
	verifier.Evidence, verifier.RecordDir, verifier.ExtraExcludedPaths = evidence, recordDir, c.ExcludedPaths()
	// The agent has written to its group's directory.
	verifier.Copies = slices.DeleteFunc(slices.Clone(c.Copies), func(c Copy) bool { return c.Shared })
	// The task's files in the workspace come with the evidence.
	verifier.Files = maps.Clone(c.Files)
	maps.DeleteFunc(verifier.Files, func(name, _ string) bool {
		return !path.IsAbs(name) || strings.HasPrefix(path.Clean(name), p.Workspace.Dir()+"/")
	})
	return verifier
}

// verifierPrefix starts the ID of each of the task's verifiers.
func (c Config) verifierPrefix() string { return fmt.Sprintf("%.40s-verify-", c.ID) }

// variable returns the value that a variable has for the task's command.
func (c Config) variable(name string) string {
	value, set := c.Plan.Env[name]
	for _, variable := range c.Image.Config.Env {
		if ofImage, found := strings.CutPrefix(variable, name+"="); found && !set {
			value = ofImage
		}
	}
	return value
}
