package plan

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// MaxCommand is the length of the longest command that can be sent over SSH.
const MaxCommand = 4 << 10

// SSH says whom a credential logs in as, and to which servers. The credential is for git if it has a [Forge].
type SSH struct {
	User string `json:"user"`
	// HostKeys and HostCAs are public keys, each as a line of authorized_keys with no comment.
	HostKeys []string `json:"host_keys,omitempty"`
	HostCAs  []string `json:"host_cas,omitempty"`
	// Commands are patterns in which * stands for one plain name.
	Commands []string `json:"commands,omitempty"`
}

// FormatSSHKey returns a key as a plan holds it.
func FormatSSHKey(key ssh.PublicKey) string {
	return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key)))
}

// HostKeyAlgorithms lists first those that could pass, since a server with several keys shows only one.
// The others follow, so that a refusal can name the key.
func (s SSH) HostKeyAlgorithms() []string {
	var certified, pinned, others []string
	for _, algorithm := range ssh.SupportedAlgorithms().HostKeys {
		keyType := algorithm
		if algorithm == ssh.KeyAlgoRSASHA256 || algorithm == ssh.KeyAlgoRSASHA512 {
			keyType = ssh.KeyAlgoRSA
		}
		switch {
		case s.HostCAs != nil && strings.Contains(algorithm, "-cert-"):
			certified = append(certified, algorithm)
		case slices.ContainsFunc(s.HostKeys, func(key string) bool { return strings.HasPrefix(key, keyType+" ") }):
			pinned = append(pinned, algorithm)
		default:
			others = append(others, algorithm)
		}
	}
	return slices.Concat(certified, pinned, others)
}

// CheckHostKey refuses a server's key unless it is pinned, or a pinned authority has certified it for that host.
func (s SSH) CheckHostKey(to Endpoint, key ssh.PublicKey) error {
	certificate, certified := key.(*ssh.Certificate)
	if certified {
		key = certificate.Key
	}
	if slices.Contains(s.HostKeys, FormatSSHKey(key)) {
		return nil
	}
	why := errors.New("it is not among the credential's host_keys")
	switch {
	case s.HostCAs == nil:
	case !certified:
		why = errors.New("it has no certificate, and is not among the credential's host_keys")
	case certificate.CertType != ssh.HostCert || !slices.Contains(s.HostCAs, FormatSSHKey(certificate.SignatureKey)):
		why = errors.New("it has no host certificate from the credential's host_cas")
	default:
		why = new(ssh.CertChecker).CheckCert(string(to.Host), certificate)
	}
	if why == nil {
		return nil
	}
	return fmt.Errorf("%s has the host key %s, which is refused: %w; if the key is genuine, the operator can pin it", to, ssh.FingerprintSHA256(key), why)
}

// SignsSSHKeys reports whether the credential's Vault path signs a key that is made for the task.
func (c Credential) SignsSSHKeys() bool {
	return c.Protocol == ProtocolSSH && c.Vault != nil && c.Vault.Dynamic == DynamicWrite
}

// gitCommand matches what git runs on a server, and has the service and the repository as its groups.
var gitCommand = lazy.Regexp(`^git-(upload-pack|upload-archive|receive-pack) '/?([^']+?)(?:\.git)?/?'$`)

// ChecksPushIn reports whether a permitted command is a push that must pass [Credential.Push] and [Credential.PushOption].
func (c Credential) ChecksPushIn(command string) bool {
	return c.LimitsPushes() && strings.HasPrefix(command, "git-receive-pack ")
}

// Command judges a command for one of an SSH credential's hosts, where a shell will read it.
func (c Credential) Command(command string) Verdict {
	v := Verdict{Code: DenyCredentialScope, Reason: fmt.Sprintf("the command %s is outside credential %q", message.Quote(command), c.Name)}
	switch git := gitCommand().FindStringSubmatch(command); {
	case len(command) > MaxCommand:
		v.Fix = fmt.Sprintf("send one of at most %s", Size(MaxCommand))
	case c.Forge == nil:
		if slices.ContainsFunc(c.SSH.Commands, func(pattern string) bool { return matchesCommand(pattern, command) }) {
			return Verdict{Allow: true}
		}
		v.Reason += ", which permits " + message.List(c.SSH.Commands)
		v.Fix = "send one of those exactly, with letters, digits, ., _ and - for any *, or have the operator add to commands"
	case strings.HasPrefix(command, "git-lfs-"):
		v.Reason += ", since Git LFS would get a token of its own"
		v.Fix = "use an HTTPS remote and credential for LFS"
	case git == nil:
		v.Reason += ", which is only for git"
		v.Fix = "use git itself"
	case matchesRepository(c.Forge.Repos, git[2]):
		return Verdict{Allow: true}
	case !IsRepository(git[2]):
		v.Fix = "name the repository by its plain path"
	default:
		v.Reason += ", which is for repositories matching " + message.List(c.Forge.Repos)
		v.Fix = "the operator can change repos in that credential's block"
	}
	return v
}

// matchesCommand compares text, since no parser can know the server's shell. What a * stands for
// is never special to a shell, an option, a second argument or another directory.
func matchesCommand(pattern, command string) bool {
	expression := strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, `[A-Za-z0-9][A-Za-z0-9._-]*`)
	matched, _ := regexp.MatchString("^"+expression+"$", command) // a pattern that is not UTF-8 matches nothing
	return matched
}
