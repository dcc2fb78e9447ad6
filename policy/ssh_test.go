package policy

import (
	"regexp"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	hostKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop"
	sshHost = "protocol = \"ssh\"\nhosts = [\"a.test\"]\n"
	pinned  = sshHost + "host_keys = [\"a.test " + hostKey + " a comment\"]\n"
)

func TestSSHCommands(t *testing.T) {
	// Each command has a part of its refusal, or "".
	for settings, commands := range map[string]map[string]string{
		"user = \"deploy\"\n" + `commands = ["sudo systemctl restart app", "deploy --tag app:* /srv/*", "uptime | head -1"]`: {
			"sudo systemctl restart app": "", "deploy --tag app:1.2-rc_3 /srv/web": "", "uptime | head -1": "",

			"": "which permits", "sh": "which permits", "uptime ": "which permits", "git-upload-pack 'a'": "which permits",
			"sudo systemctl restart app; id": "exactly", "sudo systemctl restart app\n": "exactly", "sudo systemctl restart app2": "exactly",
			"id\nsudo systemctl restart app": "exactly", "X=1 sudo systemctl restart app": "exactly", "sudo systemctl restart app\x00": "exactly",
			"deploy --tag app:$(id) /srv/web": "exactly", "deploy --tag app:`id` /srv/web": "exactly", "deploy --tag app:1 --force /srv/web": "exactly",
			"deploy --tag app:1 /srv/..": "exactly", "deploy --tag app:1 /srv/a/b": "exactly", "deploy --tag app:-x /srv/a": "exactly",
			"deploy --tag app:1 /srv/*": "exactly", "deploy --tag app:1 /srv/": "exactly", "deploy --tag app:1 /srv/a>b": "exactly",
			"deploy --tag app:1 /srv/" + strings.Repeat("a", plan.MaxCommand): "at most 4KiB",
		},
		`repos = ["acme/app", "team/**", "*/docs"]`: {
			"git-upload-pack 'acme/app'": "", "git-receive-pack '/acme/app.git'": "", "git-upload-archive 'team/a/b.git/'": "",

			"git-upload-pack 'acme/payroll.git'": "matching acme/app", "git-upload-pack '~root/docs'": "matching", "git-upload-pack 'acme/app.git.git'": "matching",
			"git-upload-pack 'team/../acme/payroll'": "plain path", "git-upload-pack 'team/...git'": "plain path", "git-upload-pack '-x/docs'": "plain path",
			"git-upload-pack 'team/$(id)'": "plain path", "git-upload-pack '//acme/app'": "plain path", "git-upload-pack 'team/a\n'": "plain path",
			"git-upload-pack 'acme/app'; id": "only for git", "git-upload-pack 'team/a' 'team/b'": "only for git", "git receive-pack 'acme/app'": "only for git",
			"git-upload-pack 'acme/app'\n": "only for git", "id": "only for git", "git-lfs-authenticate acme/app download": "a token of its own",
		},
	} {
		c := planWith(t, pinned+settings).Credentials[0]
		for command, refusal := range commands {
			if v := c.Command(command); v.Allow != (refusal == "") || !strings.Contains(v.Reason+v.Fix, refusal) {
				t.Errorf("%.80q: %+v", command, v)
			}
		}
	}
}

// Whatever is permitted is plain words to a shell.
func FuzzSSHCommand(f *testing.F) {
	credentials := []plan.Credential{{Forge: &plan.Forge{Kind: plan.PlainGit}}, {SSH: plan.SSH{Commands: []string{"deploy *"}}}}
	plain := regexp.MustCompile(`^(?:deploy [[:alnum:]][\w.-]*|git-[a-z-]+ '[\w/~.][\w/~.+-]*')$`)
	f.Add("deploy a.1")
	f.Add("git-receive-pack '/a/b.git'")
	f.Fuzz(func(t *testing.T, command string) {
		for _, c := range credentials {
			if c.Command(command).Allow && (!plain.MatchString(command) || strings.Contains(command, "/../")) {
				t.Errorf("%q is permitted", command)
			}
		}
	})
}

func TestBadSSHCredentialsSayWhy(t *testing.T) {
	const stored, git, deploy = "from_env = \"K\"\n", "repos = [\"a/b\"]\n", "user = \"deploy\"\n"
	vault := func(body string) string { return pinned + git + "vault {\n" + body + "\n}" }
	for body, want := range map[string]string{
		stored + sshHost + git:                                                     "needs host_keys or host_cas",
		stored + sshHost + git + `host_keys = ["SHA256:abc"]`:                      "one public Ed25519",
		stored + sshHost + git + `host_keys = ["@revoked ` + hostKey + `"]`:        "no marker",
		stored + sshHost + git + `host_cas = ["` + hostKey + `\n` + hostKey + `"]`: "in each entry",
		stored + pinned + deploy:                                                   "permits nothing",
		stored + pinned + `commands = ["id"]`:                                      "name the account",
		stored + pinned + git + `commands = ["id"]`:                                "not both",
		stored + pinned + deploy + `commands = ["*"]`:                              "could run a shell",
		stored + pinned + deploy + `commands = ["ls **"]`:                          "a * for each argument",
		stored + pinned + deploy + `commands = ["a\nb"]`:                           "one line",
		stored + pinned + git + `env = "KEY"`:                                      "no placeholder",
		stored + pinned + git + `paths = ["/a"]`:                                   "does not apply",
		stored + strings.Replace(pinned, "a.test", "a.test:*", 1) + git:            "range of ports",
		stored + "hosts = [\"a.test\"]\n" + `commands = ["id"]`:                    "does not apply",

		vault(`path = "ssh/sign/a"`):                                                         `dynamic = "write"`,
		vault("path = \"ssh/issue/a\"\ndynamic = \"write\""):                                 "MOUNT/sign/ROLE",
		vault("path = \"ssh/sign/a\"\ndynamic = \"write\"\ndata = { cert_type = \"host\" }"): "sets cert_type itself",
	} {
		_, err := Parse("policy.hcl", []byte(credentialBlockWith(body)))
		wantError(t, err, want)
	}
}

func TestWorkspacesOverSSHAreRefused(t *testing.T) {
	for _, remote := range []string{"git@a.test:acme/app.git", "ssh://git@a.test/acme/app"} {
		_, err := new(Policy).Decide(Request{Operator: true, Spec: Spec{Image: "alpine", Workspace: ParseWorkspace(remote)}})
		wantError(t, err, "over HTTPS, not SSH")
	}
}
