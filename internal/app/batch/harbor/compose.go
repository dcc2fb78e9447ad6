package harbor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// composeDir has the environment's files, and the Compose files that go under and over its own.
const composeDir = "/harbor"

// startServices is run in composeDir.
const startServices = `mkdir -p /var/log; dockerd >/var/log/dockerd.log 2>&1 </dev/null &
until docker info >/dev/null 2>&1; do kill -0 $! || { cat /var/log/dockerd.log; exit 1; }; sleep 1; done
docker compose --project-name task --project-directory environment -f under.json -f environment/` + composeFile + ` -f over.json up --build --detach --wait >up.log 2>&1 ||
	{ tail up.log; exit 1; }`

// listImages is run in composeDir. It prints BuildKit's lines about bases, and the images that Compose did not build.
const listImages = `grep '^#.*] FROM ' up.log | cut -c 1-1000 | head -n 1000
format='pulled {{.Repository}}:{{.Tag}}@{{.Digest}}'
docker image ls --digests --format "$format" --filter label=com.docker.compose.project=task >built.txt &&
docker image ls --digests --format "$format" >all.txt || exit
while read -r line; do grep -qxF "$line" built.txt || echo "$line"; done <all.txt`

// imageLine matches a line of listImages.
var imageLine = regexp.MustCompile(`(?m)^(?:pulled|#\d+ \[[^]]*\] FROM) ([^\s<]+)@(sha256:[0-9a-f]{64})`)

// dockersImages returns the images that the output of listImages names.
func dockersImages(output string) (uses []batch.ImageUse) {
	for _, match := range imageLine.FindAllStringSubmatch(output, -1) {
		uses = append(uses, batch.ImageUse{Name: match[1] + ", in Docker", Digest: match[2]})
	}
	return batch.SortedImages(uses)
}

// findContainer sets $c to the container of the service $1, and shifts that away.
const findContainer = `c=$(docker ps -aq --filter label=com.docker.compose.project=task --filter "label=com.docker.compose.service=$1" | head -n 1)
[ -n "$c" ] || { echo "the service $1 has no container" >&2; exit 125; }
shift
`

// killMarked kills the processes that have the variable $1. Those of a container outlive `docker exec`.
const killMarked = `for round in 1 2 3; do for p in /proc/[0-9]*; do
	tr '\0' '\n' <$p/environ | grep -qxF "$1" && kill -9 ${p#/proc/}
done; done 2>/dev/null; true`

// compose is the services of a Compose file, which Docker runs in a privileged VM.
type compose struct {
	guest interact.Client
	// placeholders names the sandbox's variables that stand for credentials.
	placeholders []string
}

// startCompose builds and starts an environment's services, as Harbor's Docker environment does.
// It returns the images that Docker has pulled for them.
func (s *sandbox) startCompose(ctx context.Context, taskDir string, withPreset bool) ([]batch.ImageUse, error) {
	c := compose{guest: s.guest}
	for _, credential := range s.credentials {
		c.placeholders = append(c.placeholders, credential.Variables()...)
	}
	s.services = c

	under := map[string]any{"command": []string{"sh", "-c", "sleep infinity"}}
	if _, err := os.Stat(filepath.Join(taskDir, s.dir, "Dockerfile")); s.image != "" {
		under["image"] = strings.ReplaceAll(s.image, "$", "$$")
	} else if err == nil {
		under["build"] = composeDir + "/environment"
	}
	over := map[string]any{"environment": append([]string{}, slices.Sorted(maps.Keys(s.env))...)}
	if withPreset {
		over["volumes"] = []string{presetDir + ":" + presetDir + ":ro"}
	}
	for name, main := range map[string]any{"under.json": under, "over.json": over} {
		text, _ := json.Marshal(map[string]any{"services": map[string]any{mainService: main}}) // plain data
		if _, err := s.guest.Write(ctx, interact.Path{Path: composeDir + "/" + name}, bytes.NewReader(text)); err != nil {
			return nil, err
		}
	}
	files := pack(filepath.Join(taskDir, s.dir), "environment", nil)
	defer files.Close()
	if _, err := s.guest.Unpack(ctx, interact.Path{Path: composeDir}, files); err != nil {
		return nil, err
	}

	// Harbor gives a Compose file these.
	env := map[string]string{"CONTEXT_DIR": composeDir + "/environment", "MAIN_IMAGE_NAME": "task-main", "PREBUILT_IMAGE_NAME": s.image}
	for name, dir := range map[string]string{"VERIFIER_LOGS": verifierDir, "AGENT_LOGS": agentDir, "ARTIFACTS": artifactsDir} {
		env["HOST_"+name+"_PATH"], env["ENV_"+name+"_PATH"] = dir, dir
	}
	if s.cpus > 0 {
		env["CPUS"] = fmt.Sprint(s.cpus)
	}
	if s.memory > 0 {
		env["MEMORY"] = fmt.Sprintf("%dM", s.memory/plan.MiB)
	}
	e, err := runToEnd(ctx, s.guest, interact.Command{Argv: []string{"sh", "-c", startServices}, Dir: composeDir, Env: build.Merged(s.vars, env), Timeout: s.buildTimeout})
	if err := cmp.Or(err, e.err("docker compose up")); err != nil {
		return nil, err
	}
	var listed strings.Builder
	err = c.stream(ctx, interact.Command{Argv: []string{"sh", "-c", listImages}, Dir: composeDir, Timeout: overhead}, nil, &listed)
	return dockersImages(listed.String()), err
}

func inService(service, script string, args ...string) interact.Command {
	return interact.Command{Argv: append([]string{"sh", "-c", findContainer + script, "sh", service}, args...)}
}

func (c compose) exec(ctx context.Context, cmd command) (exit, error) {
	mark := "PADDOCK_COMMAND=" + client.NewName()
	args := []string{"--env", mark}
	for _, name := range c.placeholders {
		args = append(args, "--env", name)
	}
	for name, value := range cmd.env {
		args = append(args, "--env", name+"="+value)
	}
	if cmd.user != "" {
		args = append(args, "--user", cmd.user)
	}
	if cmd.dir != "" {
		args = append(args, "--workdir", cmd.dir)
	}
	// The container's ID goes between the options and the command.
	const script = `n=$1; shift; for a; do shift; [ $n = 0 ] && set -- "$@" "$c"; set -- "$@" "$a"; n=$((n - 1)); done; exec docker exec "$@"`
	run := inService(cmd.service, script, slices.Concat([]string{fmt.Sprint(len(args))}, args, cmd.argv())...)
	run.Timeout = cmd.timeout
	e, err := runToEnd(ctx, c.guest, run)
	if err == nil && e.timedOut {
		_, err = runToEnd(ctx, c.guest, interact.Command{Argv: []string{"sh", "-c", killMarked, "sh", mark}})
	}
	return e, err
}

// stream runs a command with its input or its output connected.
func (c compose) stream(ctx context.Context, cmd interact.Command, in io.Reader, out io.Writer) error {
	var e exit
	cmd.Stdin = in != nil
	ended, err := c.guest.Run(ctx, cmd, process.IO{Stdin: in, Stdout: out, Stderr: &e.output})
	e.code = ended.Code
	return cmp.Or(err, e.err("docker"))
}

func (c compose) put(ctx context.Context, dir string, archive io.Reader) error {
	return c.stream(ctx, inService(mainService, `docker exec --user 0 --workdir / "$c" mkdir -p "$1" && docker cp - "$c:$1"`, dir), archive, io.Discard)
}

func (c compose) get(ctx context.Context, service, source string, read func(io.Reader) error) error {
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		err := c.stream(ctx, inService(service, `docker cp "$c:$1" -`, source), nil, w)
		if isFailure(err) {
			err = wire.NotFound.Errorf("%v", err)
		}
		w.CloseWithError(err)
	}()
	return read(r)
}

func (c compose) stopMain(ctx context.Context) error {
	return c.stream(ctx, inService(mainService, `docker stop --time 1 "$c"`), nil, io.Discard)
}
