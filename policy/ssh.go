package policy

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// sshCertificateTTL is how long a certificate lasts, unless the vault block's data says otherwise.
const sshCertificateTTL = "5m"

var sshUser = lazy.Regexp(`^\w[\w.@-]{0,127}$`)

// parseSSH completes a credential for SSH, whose hosts, forge and source are known.
func (b credentialBlock) parseSSH(at location, c *plan.Credential) {
	c.SSH = plan.SSH{
		User:     strings.TrimSpace(b.User),
		HostKeys: parseSSHKeys(at.field("host_keys"), b.HostKeys),
		HostCAs:  parseSSHKeys(at.field("host_cas"), b.HostCAs),
	}
	if c.SSH.User == "" && c.Forge != nil {
		c.SSH.User = "git"
	}
	if !sshUser.MatchString(c.SSH.User) {
		at.field("user").reportf(`name the account to log in to, as in user = "deploy"`)
	}
	if len(b.HostKeys)+len(b.HostCAs) == 0 {
		at.reportf("%s needs host_keys or host_cas, to know its servers by: `ssh-keyscan HOST` prints their keys", message.Quote(b.Name))
	}
	if b.Env != "" {
		at.field("env").reportf("an SSH client needs no placeholder: remove it")
	}
	for _, host := range c.Hosts() {
		if _, ports, _ := plan.SplitPorts(host.String()); strings.ContainsAny(ports, "*-") {
			at.field("hosts").reportf("%s has a range of ports, which a client's known hosts cannot: name each port", host)
		}
	}

	switch {
	case c.Forge != nil && b.Commands != nil:
		at.field("commands").reportf("a command could get around repos and push_branches: give a credential those or commands, not both")
	case c.Forge == nil && len(b.Commands) == 0:
		at.reportf("%s permits nothing: add repos or push_branches for git, or else commands", message.Quote(b.Name))
	}
	for at, command := range each(at.field("commands"), b.Commands) {
		command = strings.TrimSpace(command)
		program, _, _ := strings.Cut(command, " ")
		switch {
		case command == "" || len(command) > plan.MaxCommand || message.Printable(command) != command:
			at.reportf("%s is not a command: write one line of at most %s", message.Quote(command), plan.Size(plan.MaxCommand))
		case strings.Contains(program, "*"):
			at.reportf("%s could run a shell: name the program, and keep * for its arguments", message.Quote(command))
		case strings.Contains(command, "**"):
			at.reportf("%s has **: write a * for each argument", message.Quote(command))
		}
		c.SSH.Commands = append(c.SSH.Commands, command)
	}
	if c.Vault != nil {
		b.Vault.parseSigning(at.field("vault"), c)
	}
}

// parseSigning checks a path of Vault's SSH engine, if the block has one, and fills in what is asked of it.
func (b vaultBlock) parseSigning(at location, c *plan.Credential) {
	signs := path.Base(path.Dir(c.Vault.Path)) == "sign"
	if c.Vault.Dynamic == "" && (!signs || c.Vault.Fields != nil) {
		return // a stored key
	}
	if !signs || !c.SignsSSHKeys() || c.Vault.Fields != nil {
		at.reportf(`for a certificate write path = "MOUNT/sign/ROLE" and dynamic = %q, with no field; for a stored key, a KV path and its field`, plan.DynamicWrite)
		return
	}
	if c.Vault.Data == nil {
		c.Vault.Data = map[string]any{}
	}
	for _, name := range []string{"public_key", "cert_type"} {
		if c.Vault.Data[name] != nil {
			at.field("data").reportf("Paddock sets %s itself: remove it", name)
		}
	}
	for name, value := range map[string]string{"valid_principals": c.SSH.User, "ttl": sshCertificateTTL} {
		if c.Vault.Data[name] == nil {
			c.Vault.Data[name] = value
		}
	}
}

var sshKeyTypes = []string{ssh.KeyAlgoED25519, ssh.KeyAlgoECDSA256, ssh.KeyAlgoECDSA384, ssh.KeyAlgoECDSA521, ssh.KeyAlgoRSA}

// parseSSHKeys takes lines of a .pub file or of ssh-keyscan. It quotes none, which could be a private key.
func parseSSHKeys(at location, lines []string) (keys []string) {
	for at, line := range each(at, lines) {
		line = strings.TrimSpace(line)
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil || !slices.Contains(sshKeyTypes, key.Type()) || strings.HasPrefix(line, "@") || strings.ContainsAny(line, "\r\n") {
			at.reportf(`write one public Ed25519, ECDSA or RSA key in each entry, as in "ssh-ed25519 AAAA...", with no marker such as @cert-authority`)
			continue
		}
		keys = append(keys, plan.FormatSSHKey(key))
	}
	return keys
}
