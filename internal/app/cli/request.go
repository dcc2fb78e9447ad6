package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// runOptions are the flags of `paddock run`.
type runOptions struct {
	host    hostOptions
	request policy.Request // all but its Spec

	configFile, policyPath, recordDir string
	memory, entrypoint                string
	env, publish                      []string
	observe, imageOptional            bool
	interactive, tty                  bool // declared by run alone
	files                             fileOptions
	storage                           storageOptions

	// base stands for the config file, if there is none.
	base policy.Spec

	// These override the config file.
	spec     policy.Spec
	egress   policy.EgressSpec
	limits   policy.LimitsSpec
	audit    policy.AuditSpec
	syscalls policy.SyscallsSpec
}

func (o *runOptions) declare(flags *pflag.FlagSet) {
	flags.SetInterspersed(false)
	flags.SortFlags = false
	flags.StringVar(&o.spec.Image, "image", "", "run the image `REF`: a registry's, oci:DIR, docker-archive:FILE or dir:PATH")
	flags.StringVar(&o.spec.Isolation, "isolation", "", "isolate with `NAME`: cloud-hypervisor (default, unless $PADDOCK_ISOLATION is set), qemu or namespace")
	flags.StringVar(&o.configFile, "config", "", "read the body of a job's config block from `FILE`; flags override it")
	flags.StringVar(&o.policyPath, "policy", "", "read credentials and profiles from `PATH`, a file or a directory")
	flags.StringVar(&o.request.Namespace, "namespace", "default", "apply the profile of the Nomad namespace `NAME`")
	flags.StringVar(&o.recordDir, "record", "", "keep the result and the audit log in `DIR`")

	flags.StringArrayVarP(&o.env, "env", "e", nil, "set a variable, as `K=V`, or pass on your own K")
	flags.StringVar(&o.request.User, "user", "", "run as the image's `USER`[:GROUP]")
	flags.StringVar(&o.spec.WorkDir, "work-dir", "", "run in `DIR`")
	flags.StringVar(&o.entrypoint, "entrypoint", "", "replace the image's entrypoint with `PROGRAM`, or with nothing if empty")

	o.files.declare(flags)
	o.storage.declare(flags)

	flags.StringSliceVar(&o.egress.Allow, "allow", nil, "allow connections to `HOST[:PORT]`, a wildcard, a range or a @preset")
	flags.StringSliceVar(&o.egress.Deny, "deny", nil, "refuse connections to `HOST[:PORT]`, even if allowed")
	flags.StringSliceVar(&o.egress.Passthrough, "passthrough", nil, "do not inspect TLS to `HOST[:PORT]`, if it is allowed")
	flags.Func("as-of", "have PyPI, npm and the Go proxy answer as they would have at `DATE`", func(date string) error {
		if date == "" { // as from a variable that is not set
			return errors.New("the date is empty")
		}
		o.egress.AsOf = date
		return nil
	})
	flags.StringArrayVar(&o.egress.Mirrors, "mirror", nil, "treat `KIND=URL` as a registry of pypi, pypi-files, npm or go")
	flags.StringSliceVar(&o.request.AllowPrivate, "allow-private", nil, "let allowed hosts be in the non-public range `CIDR`")
	flags.BoolVar(&o.observe, "observe", false, "let every public host through, to learn an allowlist from the record")
	flags.StringSliceVar(&o.spec.Credentials, "credential", nil, "broker the policy's credential `NAME`, and allow its hosts")
	flags.StringArrayVar(&o.publish, "publish", nil, "forward `[ADDRESS:]PORT:GUEST_PORT` to the sandbox; ADDRESS defaults to 127.0.0.1")

	flags.Float64Var(&o.request.CPUs, "cpus", 0, "limit CPU to `N` cores")
	flags.StringVar(&o.memory, "memory", "", "limit memory to `SIZE`")
	flags.StringVar(&o.limits.Disk, "disk", "", "limit writes to `SIZE`")
	flags.IntVar(&o.limits.Pids, "pids", 0, "limit processes and threads to `N`")
	flags.StringVar(&o.limits.Timeout, "timeout", "", "limit wall-clock time to `DURATION`, or none")
	flags.StringVar(&o.limits.Paused, "max-paused", "", "after a pause of `DURATION`, save the sandbox as a snapshot and end it")
	flags.StringVar(&o.limits.CPUTime, "cpu-time", "", "limit CPU time to `DURATION`")
	flags.StringVar(&o.limits.Output, "output", "", "limit standard output and error to `SIZE`")

	flags.StringVar(&o.audit.Level, "audit", "", "audit system calls at `LEVEL`: off, standard (default) or full")
	flags.StringSliceVar(&o.syscalls.Deny, "deny-syscall", nil, "refuse the system call `NAME`, besides the usual ones")
	flags.BoolVar(&o.spec.Privileged, "privileged", false, "give the command the whole of its VM, as Docker Engine needs")

	o.host.declareRegistry(flags)
	o.host.declareProxy(flags)
	o.host.declareMachine(flags)
}

// toRequest returns the request that the flags and the config file describe.
func (o *runOptions) toRequest(flags *pflag.FlagSet, argv []string) (req policy.Request, err error) {
	req = o.request
	req.Operator, req.DefaultIsolation = true, plan.Isolation(os.Getenv("PADDOCK_ISOLATION"))
	if name := req.DefaultIsolation; name != "" && !slices.Contains(plan.Isolations(), name) {
		return req, fmt.Errorf("PADDOCK_ISOLATION is %q; use one of %v", name, plan.Isolations())
	}
	req.Spec, err = o.toSpec(flags, argv)
	if err != nil {
		return req, err
	}
	if o.memory != "" {
		req.Memory, err = plan.ParseSize(o.memory)
		if err != nil {
			return req, fmt.Errorf("--memory: %w", err)
		}
	}
	// The policy would take a zero for a limit that was left out, and use the default.
	for name, zero := range map[string]bool{"cpus": req.CPUs == 0, "memory": req.Memory == 0, "pids": o.limits.Pids == 0} {
		if zero && flags.Changed(name) {
			return req, fmt.Errorf("--%s must be more than zero", name)
		}
	}
	req.Env, err = parseEnv(o.env)
	return req, err
}

func (o *runOptions) toSpec(flags *pflag.FlagSet, argv []string) (policy.Spec, error) {
	spec, err := o.readSpec()
	if err != nil {
		return spec, err
	}
	if len(spec.Ports) > 0 {
		return spec, fmt.Errorf("%s: ports names a Nomad group's ports; use --publish", o.configFile)
	}
	o.override(&spec)
	if err := o.files.override(&spec); err != nil {
		return spec, err
	}
	if err := o.storage.override(&spec); err != nil {
		return spec, err
	}
	if flags.Changed("entrypoint") {
		spec.Entrypoint = []string{o.entrypoint}
	}
	if flags.Changed("privileged") {
		spec.Privileged = o.spec.Privileged
	}
	if len(argv) > 0 {
		if argv[0] == "" {
			return spec, errors.New("the command is an empty string")
		}
		spec.Command, spec.Args = argv[0], argv[1:]
	}
	if spec.Image == "" && spec.Snapshot == "" && spec.KeptDisk == "" && !o.imageOptional {
		return spec, errors.New("no image was given; add --image, such as --image python:3.13-slim")
	}
	spec.Image, err = policy.AbsoluteImage(spec.Image)
	return spec, err
}

func (o *runOptions) readSpec() (policy.Spec, error) {
	if o.configFile == "" {
		return o.base, nil
	}
	src, err := policy.ReadFile(o.configFile)
	if err != nil {
		return policy.Spec{}, fmt.Errorf("--config: %w", err)
	}
	return policy.ParseSpec(o.configFile, src)
}

func parseEnv(variables []string) (map[string]string, error) {
	env := map[string]string{}
	for _, variable := range variables {
		name, value, ok := strings.Cut(variable, "=")
		if !ok {
			value, ok = os.LookupEnv(name)
		}
		if !ok {
			return nil, fmt.Errorf("--env %s: you have no such variable to pass on; write %[1]s=VALUE", name)
		}
		env[name] = value
	}
	return env, nil
}

// override applies the flags to a spec. Each replaces its field, lists included.
func (o *runOptions) override(spec *policy.Spec) {
	spec.Image = cmp.Or(o.spec.Image, spec.Image)
	spec.Isolation = cmp.Or(o.spec.Isolation, spec.Isolation)
	spec.WorkDir = cmp.Or(o.spec.WorkDir, spec.WorkDir)
	replaceList(&spec.Credentials, o.spec.Credentials)

	spec.Egress = cmp.Or(spec.Egress, new(policy.EgressSpec))
	replaceList(&spec.Egress.Allow, o.egress.Allow)
	replaceList(&spec.Egress.Passthrough, o.egress.Passthrough)
	spec.Egress.AsOf = cmp.Or(o.egress.AsOf, spec.Egress.AsOf)
	// Denials and mirrors add to the file's, since dropping one would be dangerous.
	spec.Egress.Mirrors = append(spec.Egress.Mirrors, o.egress.Mirrors...)
	spec.Egress.Deny = append(spec.Egress.Deny, o.egress.Deny...)
	if o.observe {
		spec.Egress.Mode = "observe"
	}

	if o.audit.Level != "" {
		spec.Audit = &o.audit
	}
	spec.Syscalls = cmp.Or(spec.Syscalls, new(policy.SyscallsSpec))
	spec.Syscalls.Deny = append(spec.Syscalls.Deny, o.syscalls.Deny...)

	limits := cmp.Or(spec.Limits, new(policy.LimitsSpec))
	spec.Limits = &policy.LimitsSpec{
		Timeout: cmp.Or(o.limits.Timeout, limits.Timeout),
		Paused:  cmp.Or(o.limits.Paused, limits.Paused),
		CPUTime: cmp.Or(o.limits.CPUTime, limits.CPUTime),
		Disk:    cmp.Or(o.limits.Disk, limits.Disk),
		Pids:    cmp.Or(o.limits.Pids, limits.Pids),
		Output:  cmp.Or(o.limits.Output, limits.Output),

		Artifacts: cmp.Or(o.files.artifactLimit, limits.Artifacts),
	}
}

func replaceList(list *[]string, with []string) {
	if with != nil {
		*list = with
	}
}
