package harbor

import (
	"cmp"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	configFile  = "task.toml"
	composeFile = "docker-compose.yaml"
	// mainService is the agent's.
	mainService = "main"

	// maxText bounds a task.toml, an instruction and a .harborignore.
	maxText  = plan.MiB
	maxSteps = 100

	// harborTimeout is Harbor's default for a build and for a verifier.
	harborTimeout = 10 * time.Minute
)

// A task is a task's directory, with Harbor's defaults and inheritance applied. Its paths are relative to dir.
type task struct {
	dir         string
	labels      map[string]string
	environment environment
	// steps has one with no name, for a task that lists none.
	steps []step
	// finalReward makes the last step's rewards the task's, in place of the mean.
	finalReward bool
	solutionEnv map[string]string
	// otherEnv has the batch's variables that the task does not name.
	otherEnv map[string]string
}

// An environment is what a sandbox is made from.
type environment struct {
	// dir has its Dockerfile or its Compose file. An image takes the place of a Dockerfile.
	dir, image string
	compose    bool
	// copyDir puts dir's files in the working directory.
	copyDir      bool
	buildTimeout time.Duration
	cpus         float64
	memory, disk plan.Size
	workdir      string
	env          map[string]string
	network      network
	health       *healthcheck
}

// A network is all that the batch's flags allow, or if it is restricted, only some hosts of those.
type network struct {
	restricted bool
	hosts      []plan.Destination
}

type healthcheck struct {
	command                                       string
	interval, timeout, startPeriod, startInterval time.Duration
	retries                                       int
}

// A phase is the agent's turn, or the verifier's.
type phase struct {
	user    string
	timeout time.Duration // or 0 for none
	network network
}

type step struct {
	name, instruction string
	// workdir is copied in first, unless it is empty.
	workdir  string
	hasSetup bool
	health   *healthcheck
	solution string
	agent    phase

	hooks     []command
	artifacts []artifact

	verifier    phase
	verifierEnv map[string]string
	// separate is nil if the tests run in the agent's sandbox.
	separate *environment
	// tests are copied over one another. There are none if the separate environment has its own.
	tests     []string
	minReward map[string]float64
}

type artifact struct {
	Source      string   `toml:"source"`
	Destination string   `toml:"destination"`
	Exclude     []string `toml:"exclude"`
	Service     string   `toml:"service"`
}

// environment reads the settings at a place in the file, for what dir or image defines.
func (l *loader) environment(at string, c environmentConfig, dir, image string) environment {
	hasDir, hasDockerfile := l.has(dir), l.has(dir+"/Dockerfile")
	e := environment{
		dir: dir, image: image, compose: l.has(dir + "/" + composeFile), workdir: c.Workdir,
		buildTimeout: l.timeout(at+".build_timeout_sec", c.BuildTimeout, harborTimeout),
		cpus:         l.positive(at+".cpus", c.CPUs),
		memory:       l.size(at+".memory", c.MemoryMB, c.Memory),
		disk:         l.size(at+".storage", c.StorageMB, c.Storage),
		env:          l.variables(at+".env", c.Env),
		health:       l.healthcheck(at+".healthcheck", c.Healthcheck),
	}
	e.copyDir = hasDir && !hasDockerfile && !e.compose && dir == "environment"
	if image == "" && !hasDockerfile && !e.compose {
		l.refuse(dir, "there is no Dockerfile or %s, and no docker_image", composeFile)
	}
	if e.compose && l.isolation() == plan.Namespace {
		l.refuse(dir+"/"+composeFile, "Docker needs a privileged VM: choose another --isolation")
	}
	if c.Workdir != "" && !path.IsAbs(c.Workdir) {
		l.refuse(at+".workdir", "write an absolute path")
	}
	if c.Mode == "" && c.Hosts == nil {
		c.Mode = "public"
		if c.AllowInternet != nil && !*c.AllowInternet {
			c.Mode = "no-network"
		}
	}
	e.network = l.network(at, c.networkConfig, network{})

	for _, unsupported := range []struct {
		isSet           bool
		setting, reason string
	}{
		{c.OS != "" && !strings.EqualFold(c.OS, "linux"), "os", "sandboxes run only Linux"},
		{c.GPUs != 0, "gpus", "sandboxes have no GPU"},
		{len(c.GPUTypes) > 0, "gpu_types", "sandboxes have no GPU"},
		{c.TPU != nil, "tpu", "sandboxes have no TPU"},
		{len(c.MCPServers) > 0 && l.Agent.isReal(), "mcp_servers", "an agent cannot be told of them"},
		{c.SkillsDir != "" && l.Agent.isReal(), "skills_dir", "an agent cannot be told of it"},
	} {
		if unsupported.isSet {
			l.refuse(at+"."+unsupported.setting, "%s", unsupported.reason)
		}
	}
	return e
}

func (l *loader) healthcheck(at string, c *healthConfig) *healthcheck {
	if c == nil {
		return nil
	}
	if c.Command == "" {
		l.refuse(at+".command", "it is missing")
	}
	return &healthcheck{
		command: c.Command, retries: *cmp.Or(c.Retries, new(3)),
		timeout:       l.timeout(at+".timeout_sec", c.Timeout, 30*time.Second),
		interval:      l.pause(at+".interval_sec", c.Interval, 5*time.Second),
		startPeriod:   l.pause(at+".start_period_sec", c.StartPeriod, 0),
		startInterval: l.pause(at+".start_interval_sec", c.StartInterval, 5*time.Second),
	}
}

// network reads a table's network_mode, which can only narrow what the batch's flags allow.
func (l *loader) network(at string, c networkConfig, inherited network) network {
	if len(c.Hosts) > 0 && c.Mode != "allowlist" {
		l.refuse(at+".allowed_hosts", `it needs network_mode = "allowlist"`)
	}
	switch c.Mode {
	case "":
		return inherited
	case "public":
		if !l.HasPublic {
			l.refuse(at+".network_mode", `say what "public" reaches: --observe for every public host, --allow HOST for some, or --allow "" for none`)
		}
		return network{}
	case "no-network", "allowlist":
	default:
		l.refuse(at+".network_mode", `write "public", "no-network" or "allowlist"`)
	}
	n := network{restricted: true}
	for _, host := range c.Hosts {
		wanted, err := policy.ParseDestinations("allowed_hosts", []string{host})
		if err != nil || len(wanted) != 1 || wanted[0].HasPorts() {
			l.refuse(at+".allowed_hosts", "%.100q is not a name, an address or a range", host)
			continue
		}
		before := len(n.hosts)
		if l.Request.Spec.AllowsEgress(wanted[0]) {
			n.hosts = append(n.hosts, wanted[0])
		}
		for _, allowed := range l.Request.Spec.AllowedEgress() { // Harbor's hosts have every port
			if allowed.HasPorts() && allowed.WithoutPorts().Within(wanted) {
				n.hosts = append(n.hosts, allowed)
			}
		}
		if len(n.hosts) == before {
			l.refuse(at+".allowed_hosts", "a task cannot open a host by itself: add --allow %.100q", host)
		}
	}
	return n
}

// phase applies a table's settings to what it inherits.
func (l *loader) phase(at string, c phaseConfig, inherited phase) phase {
	return phase{
		user:    cmp.Or(l.user(at+".user", c.User), inherited.user),
		timeout: l.timeout(at+".timeout_sec", c.Timeout, inherited.timeout),
		network: l.network(at, c.networkConfig, inherited.network),
	}
}

// canary matches the comments at the top of an instruction that mark it for training sets, and the blank lines after them.
var canary = regexp.MustCompile(`(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\z))*(?:[ \t]*\n)*`)

// step reads the step whose files are in dir. At is the start of its settings' names.
func (l *loader) step(at, dir string, c stepConfig, env environment) step {
	top := l.config
	s := step{name: c.Name, health: l.healthcheck(at+"healthcheck", c.Healthcheck), minReward: l.minReward(at+"min_reward", c.MinReward)}
	text, err := readText(l.dir, path.Join(dir, "instruction.md"))
	if err != nil {
		l.refuse(path.Join(dir, "instruction.md"), "%v", err)
	}
	s.instruction = canary.ReplaceAllString(text, "")
	if err == nil && strings.TrimSpace(s.instruction) == "" && l.Agent.isReal() {
		l.refuse(path.Join(dir, "instruction.md"), "it is empty")
	}
	if workdir := path.Join(dir, "workdir"); s.name != "" && l.has(workdir) {
		s.workdir, s.hasSetup = workdir, l.has(workdir+"/setup.sh")
	}
	if l.Agent.Oracle {
		s.solution = "solution"
		if own := path.Join(dir, "solution"); l.has(own) {
			s.solution = own
		}
		l.needScript("solve.sh", s.solution)
	}
	s.agent = l.phase(at+"agent", c.Agent, l.phase("agent", top.Agent, phase{timeout: l.agentTimeout(), network: env.network}))

	s.hooks = slices.Concat(l.hooks("verifier.collect", top.Verifier, env), l.hooks(at+"verifier.collect", c.Verifier, env))
	s.artifacts = slices.Concat(l.artifacts("artifacts", top.Artifacts, env), l.artifacts(at+"artifacts", c.Artifacts, env))
	if !slices.ContainsFunc(s.artifacts, func(a artifact) bool { return a.Source == artifactsDir && a.Service == mainService }) {
		s.artifacts = slices.Insert(s.artifacts, 0, artifact{Source: artifactsDir, Service: mainService})
	}

	s.tests = slices.Compact([]string{"tests", path.Join(dir, "tests")})
	if cmp.Or(l.mode(at+"verifier", c.Verifier), l.mode("verifier", top.Verifier)) == "separate" {
		env = l.separate(at, dir, c.Verifier)
		s.separate = &env
		if env.dir != "environment" {
			s.tests = nil
		}
	}
	if s.tests != nil {
		l.needScript("test.sh", s.tests...)
		s.tests = slices.DeleteFunc(s.tests, func(dir string) bool { return !l.has(dir) })
	}
	s.verifier = l.phase(at+"verifier", c.Verifier.phaseConfig, l.phase("verifier", top.Verifier.phaseConfig, phase{timeout: harborTimeout, network: env.network}))
	s.verifierEnv = build.Merged(l.variables("verifier.env", top.Verifier.Env), l.variables(at+"verifier.env", c.Verifier.Env))
	return s
}

// needScript checks directories that are copied over one another, of which one must have a script.
func (l *loader) needScript(script string, dirs ...string) {
	found := false
	for _, dir := range dirs {
		if !l.has(dir) {
			continue
		}
		files, err := selectFiles(l.dir, dir)
		if err != nil {
			l.refuse(dir, "%v", err)
			return
		}
		name := path.Join(dir, script)
		found = found || files[filepath.Join(l.dir, name)]
		if hasWindowsShebang(filepath.Join(l.dir, name)) {
			l.refuse(name, "its lines end as on Windows, so it cannot run: convert them")
		}
	}
	if !found {
		l.refuse(path.Join(dirs[len(dirs)-1], script), "it is missing, or a .harborignore leaves it out")
	}
}

func (l *loader) mode(at string, c verifierConfig) string {
	switch {
	case c.Mode == "" && c.Environment != nil:
		return "separate"
	case c.Mode == "shared" && c.Environment != nil:
		l.refuse(at+".environment", `it needs environment_mode = "separate"`)
	case !slices.Contains([]string{"", "shared", "separate"}, c.Mode):
		l.refuse(at+".environment_mode", `write "shared" or "separate"`)
	}
	return c.Mode
}

// separate returns the environment of a step's separate verifier. The nearest settings apply, to the nearest
// definition: the step's image or tests, the task's, or else the agent's environment.
func (l *loader) separate(at, dir string, c verifierConfig) environment {
	top := l.config
	settings := &top.Environment
	switch {
	case c.Environment != nil:
		at, settings = at+"verifier.environment", c.Environment
	case top.Verifier.Environment != nil:
		at, settings = "verifier.environment", top.Verifier.Environment
	default:
		at = "environment"
	}
	if settings != &top.Environment && settings.Healthcheck != nil {
		l.refuse(at+".healthcheck", "Harbor never runs it: remove it")
	}
	for _, nearest := range []struct {
		settings *environmentConfig
		dir      string
	}{{c.Environment, path.Join(dir, "tests")}, {top.Verifier.Environment, "tests"}} {
		if nearest.settings != nil && nearest.settings.Image != "" {
			return l.environment(at, *settings, nearest.dir, nearest.settings.Image)
		}
		isTop := nearest.dir == "tests" && nearest.settings == top.Verifier.Environment
		if (isTop || dir != ".") && (l.has(nearest.dir+"/Dockerfile") || l.has(nearest.dir+"/"+composeFile)) {
			return l.environment(at, *settings, nearest.dir, "")
		}
	}
	return l.environment(at, *settings, "environment", top.Environment.Image)
}

func (l *loader) service(setting, name string, env environment) string {
	name = cmp.Or(strings.TrimSpace(name), mainService)
	if name != mainService && (!env.compose || strings.HasPrefix(name, "-")) {
		l.refuse(setting, "no %s has the service %.100q", composeFile, name)
	}
	return name
}

func (l *loader) hooks(at string, c verifierConfig, env environment) (hooks []command) {
	for _, hook := range c.Collect {
		if hook.Command == "" {
			l.refuse(at+".command", "it is missing")
		}
		hooks = append(hooks, command{
			script: hook.Command, service: l.service(at+".service", hook.Service, env),
			user: l.user(at+".user", hook.User), timeout: l.timeout(at+".timeout_sec", hook.Timeout, time.Minute),
		})
	}
	return hooks
}

func (l *loader) artifacts(at string, entries []any, env environment) (artifacts []artifact) {
	for _, entry := range entries {
		var a artifact
		a.Source, _ = entry.(string)
		if table, isTable := entry.(map[string]any); isTable {
			text, err := toml.Marshal(table)
			if err == nil {
				err = decodeTOML(text, &a)
			}
			if err != nil {
				l.refuse(at, "%v", err)
			}
		}
		if a.Source == "" || path.Clean(a.Source) == "/" || slices.Contains(strings.Split(a.Source, "/"), "..") {
			l.refuse(at, `%.100q is not a path below the root, with no ".."`, a.Source)
		}
		if a.Destination != "" && (!filepath.IsLocal(a.Destination) || path.Clean(a.Destination) == ".") {
			l.refuse(at+".destination", "%.100q is not a relative path to a place of its own", a.Destination)
		}
		a.Source, a.Service = path.Clean(a.Source), l.service(at+".service", a.Service, env)
		artifacts = append(artifacts, a)
	}
	return artifacts
}
