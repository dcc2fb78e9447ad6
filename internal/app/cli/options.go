package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// runOptions are the flags of `paddock run`.
type runOptions struct {
	host    sandbox.Host
	request policy.Request // all but its Spec

	configFile, policyPath, recordDir string
	memory, entrypoint                string
	env, publish                      []string
	observe, imageOptional            bool
	files                             fileOptions
	storage                           storageOptions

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
	flags.StringSliceVar(&o.request.AllowPrivate, "allow-private", nil, "let allowed hosts be in the non-public range `CIDR`")
	flags.BoolVar(&o.observe, "observe", false, "let every public host through, to learn an allowlist from the record")
	flags.StringSliceVar(&o.spec.Credentials, "credential", nil, "broker the policy's credential `NAME`, and allow its hosts")
	flags.StringArrayVar(&o.publish, "publish", nil, "forward `[ADDRESS:]PORT:GUEST_PORT` to the sandbox; ADDRESS defaults to 127.0.0.1")

	flags.Float64Var(&o.request.CPUs, "cpus", 0, "limit CPU to `N` cores")
	flags.StringVar(&o.memory, "memory", "", "limit memory to `SIZE`")
	flags.StringVar(&o.limits.Disk, "disk", "", "limit writes to `SIZE`")
	flags.IntVar(&o.limits.Pids, "pids", 0, "limit processes and threads to `N`")
	flags.StringVar(&o.limits.Timeout, "timeout", "", "limit wall-clock time to `DURATION`")
	flags.StringVar(&o.limits.CPUTime, "cpu-time", "", "limit CPU time to `DURATION`")
	flags.StringVar(&o.limits.Output, "output", "", "limit standard output and error to `SIZE`")

	flags.StringVar(&o.audit.Level, "audit", "", "audit system calls at `LEVEL`: off, standard (default) or full")
	flags.StringSliceVar(&o.syscalls.Deny, "deny-syscall", nil, "refuse the system call `NAME`, besides the usual ones")
	flags.BoolVar(&o.spec.Privileged, "privileged", false, "give the command the whole of its VM, as Docker Engine needs")

	flags.StringVar(&o.host.UpstreamCA, "upstream-ca", "", "also trust the authorities in the PEM `FILE`")
	flags.StringVar(&o.host.UpstreamProxy, "upstream-proxy", "", "connect through the HTTP proxy at `URL`")
	flags.StringSliceVar(&o.host.NoProxy, "no-proxy", nil, "connect to `HOST` directly, despite --upstream-proxy")
	mirrorFlag(flags, &o.host)
	machineFlags(flags, &o.host)
}

func mirrorFlag(flags *pflag.FlagSet, host *sandbox.Host) {
	flags.Func("registry-mirror", "ask a mirror first for a registry's images, as `REGISTRY=MIRROR`", func(entry string) error {
		host.RegistryMirrors = append(host.RegistryMirrors, entry)
		_, err := image.ParseMirrors(entry)
		return err
	})
}

// config turns the options into a sandbox's configuration, less its ID and image.
func (o *runOptions) config(ctx context.Context, flags *pflag.FlagSet, argv []string) (sandbox.Config, error) {
	request, err := o.toRequest(flags, argv)
	if err != nil {
		return sandbox.Config{}, err
	}
	config := sandbox.Config{Role: sandbox.Task, Lifetime: sandbox.Attached, RecordDir: o.recordDir}
	if config.Plan, err = node.Local(o.host, o.policyPath).Decide(ctx, request); err != nil {
		return sandbox.Config{}, err
	}
	for _, text := range o.publish {
		port, err := parsePort(text)
		if err != nil {
			return sandbox.Config{}, err
		}
		config.Ports = append(config.Ports, port)
	}
	return config, nil
}

func (o *runOptions) toRequest(flags *pflag.FlagSet, argv []string) (req policy.Request, err error) {
	req = o.request
	req.Operator, req.DefaultIsolation = true, plan.Isolation(os.Getenv("PADDOCK_ISOLATION"))
	if name := req.DefaultIsolation; name != "" && !slices.Contains(plan.Isolations(), name) {
		return req, fmt.Errorf("PADDOCK_ISOLATION is %q; use one of %v", name, plan.Isolations())
	}
	if req.Spec, err = readSpec(o.configFile); err != nil {
		return req, err
	}
	if len(req.Spec.Ports) > 0 {
		return req, fmt.Errorf("%s: ports names a Nomad group's ports; use --publish", o.configFile)
	}
	o.override(&req.Spec)
	if err := errors.Join(o.files.override(&req.Spec), o.storage.override(&req.Spec)); err != nil {
		return req, err
	}
	if flags.Changed("entrypoint") {
		req.Spec.Entrypoint = []string{o.entrypoint}
	}
	if flags.Changed("privileged") {
		req.Spec.Privileged = o.spec.Privileged
	}
	if len(argv) > 0 {
		if argv[0] == "" {
			return req, errors.New("the command is an empty string")
		}
		req.Spec.Command, req.Spec.Args = argv[0], argv[1:]
	}
	if req.Spec.Image, err = absoluteImage(req.Spec.Image); err != nil && (req.Spec.Image != "" || !o.imageOptional && req.Spec.Snapshot == "") {
		return req, err
	}
	if o.memory != "" {
		if req.Memory, err = plan.ParseSize(o.memory); err != nil {
			return req, fmt.Errorf("--memory: %w", err)
		}
	}
	// To the policy a zero is a limit left out, and would quietly become the default.
	for name, zero := range map[string]bool{"cpus": req.CPUs == 0, "memory": req.Memory == 0, "pids": o.limits.Pids == 0} {
		if zero && flags.Changed(name) {
			return req, fmt.Errorf("--%s must be more than zero", name)
		}
	}

	req.Env, err = parseEnv(o.env)
	return req, err
}

func parseEnv(variables []string) (map[string]string, error) {
	env := map[string]string{}
	for _, variable := range variables {
		name, value, ok := strings.Cut(variable, "=")
		if !ok {
			if value, ok = os.LookupEnv(name); !ok {
				return nil, fmt.Errorf("--env %s: you have no such variable to pass on; write %[1]s=VALUE", name)
			}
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
	// Dropping a denial of the file's would be a dangerous surprise.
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

func readSpec(path string) (policy.Spec, error) {
	const enough = 16 << 20 // for the parser to say that it is too much
	if path == "" {
		return policy.Spec{}, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return policy.Spec{}, fmt.Errorf("--config: %w", err)
	}
	defer file.Close()
	src, err := io.ReadAll(io.LimitReader(file, enough))
	if err != nil {
		return policy.Spec{}, fmt.Errorf("--config: %w", err)
	}
	return policy.ParseSpec(path, src)
}

// absoluteImage resolves the path in a local image's reference.
func absoluteImage(ref string) (string, error) {
	if ref == "" {
		return "", errors.New("no image was given; add --image, such as --image python:3.13-slim")
	}
	for _, scheme := range []string{"oci:", "docker-archive:", "dir:"} {
		if path, ok := strings.CutPrefix(ref, scheme); ok && path != "" {
			path, err := filepath.Abs(path)
			// The store follows no link to a directory, but these are the caller's own.
			if resolved, linkErr := filepath.EvalSymlinks(path); linkErr == nil {
				path = resolved
			}
			return scheme + path, err
		}
	}
	return ref, nil
}

func parsePort(text string) (sandbox.Port, error) {
	i := max(0, strings.LastIndexByte(text, ':'))
	outside := text[:i]
	if !strings.Contains(outside, ":") {
		outside = "127.0.0.1:" + outside
	}
	host, hostErr := netip.ParseAddrPort(outside)
	guest, guestErr := strconv.ParseUint(strings.TrimPrefix(text[i:], ":"), 10, 16)
	if hostErr != nil || guestErr != nil || host.Port() == 0 || guest == 0 {
		return sandbox.Port{}, fmt.Errorf("--publish %s: write PORT:GUEST_PORT or ADDRESS:PORT:GUEST_PORT, such as 8080:80", text)
	}
	return sandbox.Port{Label: text, Host: host, Guest: uint16(guest)}, nil
}
