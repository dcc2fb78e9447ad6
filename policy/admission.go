package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Block is a kind of block in a Nomad job that acts on the node, outside any
// sandbox, and that the driver never sees.
type Block string

// The blocks that need a profile's permission.
const (
	ArtifactBlock Block = "artifact"
	CheckBlock    Block = "check"
	IdentityBlock Block = "identity"
	SecretBlock   Block = "secret"
	TemplateBlock Block = "template"
	VaultBlock    Block = "vault"
)

// An Admission is what a profile permits of the parts of a job that only a check
// at submission can see. The zero value permits none.
type Admission struct {
	Profile string `json:"-"`
	Blocks  []Block
	// Drivers are patterns for the other drivers that tasks may use.
	Drivers []string

	// DefaultTimeout is that of a task that states none, and MaxTimeout the most that it may state.
	DefaultTimeout, MaxTimeout time.Duration `json:"-"`
	// InVault names the profile's credentials for which a task has to log in to Vault.
	InVault []string `json:"-"`
}

type admissionBlock struct {
	Blocks  []string `hcl:"blocks,optional"`
	Drivers []string `hcl:"drivers,optional"`
}

func (b admissionBlock) parse(at location) (a Admission) {
	known := []Block{ArtifactBlock, CheckBlock, IdentityBlock, SecretBlock, TemplateBlock, VaultBlock}
	for at, name := range each(at.field("blocks"), b.Blocks) {
		a.Blocks = append(a.Blocks, parseChoice(at, name, "a block that needs permission", known))
	}
	a.Drivers = parseNamePatterns(at.field("drivers"), b.Drivers, `a driver's name: write one such as "docker", or "*" for all`)
	return a
}

// Covers reports whether some profile lists a namespace.
func (p *Policy) Covers(namespace string) bool {
	for _, profile := range p.profiles {
		if matchAny(profile.Namespaces, namespace) {
			return true
		}
	}
	return false
}

// Admission returns what a job's profile permits, or the [Problems] of having none. An
// operators' namespace needs no profile, and without one is permitted nothing.
func (p *Policy) Admission(namespace, job string) (Admission, error) {
	profile, err := p.profileFor(Request{Namespace: namespace, Job: job})
	if err != nil && p.IsOperators(namespace) {
		return Admission{}, nil
	} else if err != nil {
		return Admission{}, err
	}
	a := profile.Admission
	a.Profile = profile.Name
	a.MaxTimeout = cmp.Or(profile.Max.Timeout, plan.NoTimeout)
	a.DefaultTimeout = min(cmp.Or(profile.Defaults.Timeout, plan.DefaultTimeout), a.MaxTimeout)
	a.InVault = slices.DeleteFunc(slices.Clone(profile.Credentials), func(name string) bool {
		return !slices.ContainsFunc(p.withFallbacks(profile, []plan.Credential{p.credentials[name]}), plan.Credential.NeedsVault)
	})
	return a, nil
}

// Block returns nil if a kind of block is permitted, and otherwise what would permit it.
func (a Admission) Block(block Block) error {
	if slices.Contains(a.Blocks, block) {
		return nil
	}
	return a.lacks(string(block), "blocks")
}

// Driver is like [Admission.Block], for a task on another driver.
func (a Admission) Driver(name string) error {
	if matchAny(a.Drivers, name) {
		return nil
	}
	return a.lacks(name, "drivers")
}

func (a Admission) lacks(name, setting string) error {
	if a.Profile == "" {
		return fmt.Errorf("the operator can write a profile with %s in admission.%s", message.Quote(name), setting)
	}
	return fmt.Errorf("the operator can add %s to admission.%s in profile %q", message.Quote(name), setting, a.Profile)
}

// An Access is a way into a running task. Its value is the profile's setting.
type Access string

// The kinds of access. A profile permits both unless it says otherwise.
const (
	// Exec runs a command of the caller's choice in the sandbox.
	Exec Access = "exec"
	// Control is any other operation of the control stream, such as an approval.
	Control Access = "control"
)

// Permit returns why a job's running tasks may not be reached in that way, or nil.
// It is not part of a plan, so that an edit of the policy binds tasks that already run.
func (p *Policy) Permit(access Access, namespace, job string) error {
	profile, err := p.profileFor(Request{Namespace: namespace, Job: job})
	if err != nil {
		return err
	}
	if profile.Closed[access] {
		return wire.Denied.Errorf("%s is not permitted by profile %q: the operator can set %[1]s = true there", access, profile.Name)
	}
	return nil
}

func isFalse(setting *bool) bool { return setting != nil && !*setting }
