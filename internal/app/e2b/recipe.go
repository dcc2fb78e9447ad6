package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/app/build/dockerfile"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	maxSteps = 1000
	// maxLaunch keeps an image's label small, since each description of a sandbox has it.
	maxLaunch = 16 << 10
	// templateUser is the account that every built template has, and its default user.
	templateUser = "user"
)

// A recipe is the request that starts a build.
type recipe struct {
	FromImage    string          `json:"fromImage"`
	FromTemplate string          `json:"fromTemplate"`
	Registry     json.RawMessage `json:"fromImageRegistry"`
	Force        bool            `json:"force"`
	Steps        []recipeStep    `json:"steps"`
	StartCmd     string          `json:"startCmd"`
	ReadyCmd     string          `json:"readyCmd"`
}

// A recipeStep is one instruction. The SDKs add fields that are only for themselves.
type recipeStep struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	Force     bool     `json:"force"`
	FilesHash string   `json:"filesHash"`

	files *upload
}

func (s *recipeStep) UnmarshalJSON(data []byte) error {
	type plain recipeStep
	return json.Unmarshal(data, (*plain)(s))
}

// arg returns an argument that may have been left out.
func (s recipeStep) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

// subject returns the recipe as a [build.Options.Subject].
func (r recipe) subject() []string {
	subject := []string{r.FromImage, r.FromTemplate}
	for _, step := range r.Steps {
		subject = append(append(subject, step.Type, step.FilesHash), step.Args...)
	}
	return subject
}

func (r recipe) check() error {
	switch {
	case (r.FromImage == "") == (r.FromTemplate == ""):
		return invalid("a build takes exactly one of fromImage and fromTemplate")
	case len(r.Registry) > 0 && !isBlank(r.Registry):
		return invalid("fromImageRegistry is not supported: nodes pull with their own logins, for the registries in the profile's registry_logins")
	case len(r.Steps) > maxSteps:
		return invalid("a build has at most %d steps", maxSteps)
	case len(r.StartCmd)+len(r.ReadyCmd) > maxLaunch:
		return invalid("the start and ready commands take at most %d KiB: put a longer script in a file", maxLaunch>>10)
	}
	for i, step := range r.Steps {
		n := len(step.Args)
		fits, known := map[string]bool{
			"RUN": n == 1 || n == 2, "COPY": n >= 2 && n <= 4, "ENV": n > 0 && n%2 == 0, "WORKDIR": n == 1, "USER": n == 1 && step.Args[0] != "",
		}[step.Type]
		if !known {
			return invalid("step %d: the type %.40q is not supported: use RUN, COPY, ENV, WORKDIR or USER", i+1, step.Type)
		} else if !fits {
			return invalid("step %d: %s cannot take those %d arguments", i+1, step.Type, n)
		}
	}
	return nil
}

// A draft is a template as far as it has been built.
type draft struct {
	builder *build.Builder
	files   control.Image
	config  control.ImageConfig
	launch
}

func (d *draft) apply(ctx context.Context, step recipeStep) (err error) {
	switch step.Type {
	case "RUN":
		return d.run(ctx, step.Args[0], cmp.Or(step.arg(1), d.User))
	case "COPY":
		return d.copyFiles(ctx, step)
	case "USER":
		d.User = step.Args[0]
		return d.ensureAccount(ctx, d.User)
	case "WORKDIR":
		d.Dir = resolve(cmp.Or(d.Dir, "/"), step.Args[0])
		if d.Dir != "/" {
			d.files, err = d.builder.Copy(ctx, d.files, build.Copy{Dest: d.Dir + "/", Owner: d.User})
		}
		return err
	}
	for pair := range slices.Chunk(step.Args, 2) {
		value, err := dockerfile.Expand(pair[1], build.Env(d.config.Env))
		if err != nil { // as at E2B, what a shell could not expand is text
			value = pair[1]
		}
		if err := policy.CheckEnv(map[string]string{pair[0]: value}); err != nil {
			return err
		}
		d.config.Env = build.WithVariable(d.config.Env, pair[0], value)
	}
	return policy.CheckEnv(build.Env(d.config.Env))
}

func resolve(dir, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(dir, name)
}

// run has the image's PATH come first, since a login shell may replace it.
func (d *draft) run(ctx context.Context, script, user string) (err error) {
	env := build.Env(d.config.Env)
	restorePath := "PATH='" + strings.ReplaceAll(env["PATH"], "'", `'\''`) + `':$PATH; `
	command := build.Command{Argv: loginShell(restorePath + script), Env: env, User: user, Dir: cmp.Or(d.Dir, build.Home)}
	d.files, err = d.builder.Run(ctx, d.files, command)
	if errors.Is(err, wire.UnknownUser) { // in E2B's words, which its users match
		err = fmt.Errorf("command failed: unauthenticated: invalid username: '%s'", user)
	}
	if err != nil {
		return fmt.Errorf("failed to run command '%.500s': %w", script, err)
	}
	return nil
}

// copyFiles places the uploaded entry at the source, up to its first wildcard. The SDK has applied those.
func (d *draft) copyFiles(ctx context.Context, step recipeStep) (err error) {
	source, dest := step.Args[0], step.Args[1]
	if i := strings.IndexAny(source, "*?[{"); i >= 0 {
		source, _ = path.Split(source[:i])
	}
	c := build.Copy{
		Sources: []build.Source{{Tree: step.files.tree(), Pattern: source}},
		Dest:    resolve(d.Dir, dest), Owner: cmp.Or(step.arg(2), d.User), Mode: step.arg(3),
	}
	if !path.IsAbs(c.Dest) {
		c.HomeOf = d.User
	}
	if dest == "" || strings.HasSuffix(dest, "/") || path.Base(dest) == "." {
		c.Dest = cmp.Or(c.Dest, ".") + "/"
	}
	d.files, err = d.builder.Copy(ctx, d.files, c)
	return err
}

// addAccount makes the user $1, unless the image has it, with a home and the use of sudo if that is ever
// installed. It needs no useradd. Its number is below those that Dockerfiles give to users of their own.
const addAccount = `set -e
has() { while IFS=: read -r name _ id _; do if [[ $name == "$2" || $id == "$2" ]]; then return 0; fi; done <"$1"; return 1; }
: >>/etc/passwd >>/etc/group
if ! has /etc/passwd "$1"; then
	uid=900
	while has /etc/passwd $uid || has /etc/group $uid; do uid=$((uid + 1)); done
	gid=$uid
	while IFS=: read -r name _ id _; do if [[ $name == "$1" ]]; then gid=$id; fi; done </etc/group
	has /etc/group "$1" || echo "$1:x:$gid:" >>/etc/group
	echo "$1:x:$uid:$gid::/home/$1:/bin/bash" >>/etc/passwd
	[[ ! -f /etc/shadow ]] || echo "$1:*:::::::" >>/etc/shadow
	mkdir -p "/home/$1"
	[[ ! -d /etc/skel ]] || cp -a /etc/skel/. "/home/$1"
	chown -R "$uid:$gid" "/home/$1"
fi
if [[ $1 == user ]]; then
	mkdir -p /etc/sudoers.d
	echo "user ALL=(ALL:ALL) NOPASSWD: ALL" >/etc/sudoers.d/user
	chmod 440 /etc/sudoers.d/user
fi`

var accountSyntax = lazyRegexp(`^[A-Za-z_][\w.-]{0,31}$`)

// ensureAccount leaves a number, or a user with a group, to the image.
func (d *draft) ensureAccount(ctx context.Context, user string) (err error) {
	if user == "root" || !accountSyntax().MatchString(user) {
		return nil
	}
	command := build.Command{Argv: []string{"/bin/bash", "-c", addAccount, "bash", user}, Env: map[string]string{"PATH": build.DefaultPath}, Offline: true}
	d.files, err = d.builder.Run(ctx, d.files, command)
	if errors.Is(err, wire.NoCommand) {
		return errors.New("the image has no /bin/bash, with which the SDKs run every command")
	}
	return err
}

func lazyRegexp(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}
