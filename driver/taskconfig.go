package driver

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// identityFile is where a task's `identity` block puts its token, below the
// task's directory.
const identityFile = "private/paddock.jwt"

// configForTask checks a task against the policy and describes its sandbox, but for
// the image and the record. Paths come from Nomad's own fields, never from the
// environment, which the job can override.
func (n *configuredNode) configForTask(ctx context.Context, task *pb.TaskConfig) (sandbox.Config, error) {
	request, err := n.request(task)
	if err != nil {
		return sandbox.Config{}, err
	}
	moveName := moveNameOf(task)
	request, move, err := n.Arrive(ctx, request, moveName)
	if err != nil {
		return sandbox.Config{}, err
	}
	config, err := n.configForRequest(ctx, task, request)
	if err != nil {
		return sandbox.Config{}, err
	}
	config.MoveName, config.Move = moveName, move
	config.Copies = append(config.Copies, sandbox.Copy{From: filepath.Join(task.GetAllocDir(), "alloc"), To: "/alloc", Shared: true})
	config.GroupPorts, err = groupPortsOf(task)
	return config, err
}

// configForRequest is the part of configForTask that a worker's trials get too. They share nothing with the group.
func (n *configuredNode) configForRequest(ctx context.Context, task *pb.TaskConfig, request policy.Request) (sandbox.Config, error) {
	taskDir := filepath.Join(task.GetAllocDir(), task.GetName())
	login := n.Vault
	login.Identity = identityOf(task)
	if err := screenTask(task, login.Identity); err != nil {
		return sandbox.Config{}, err
	}
	p, err := n.Decide(ctx, request)
	if err != nil {
		return sandbox.Config{}, err
	}
	if err := n.Records.CheckRoom(task.GetNamespace()); err != nil {
		return sandbox.Config{}, err
	}
	if err := checkVolumes(p.HostVolumes); err != nil {
		return sandbox.Config{}, err
	}
	ports, err := portsOf(task, request.Spec.Ports)
	if err != nil {
		return sandbox.Config{}, err
	}

	payer, err := payerOf(task)
	if err != nil {
		return sandbox.Config{}, err
	}

	labels := record.MetaLabels(metaOf(request.Env))
	maps.Copy(labels, map[string]string{
		service.LabelNamespace: task.GetNamespace(),
		service.LabelJob:       task.GetJobId(),
		node.LabelProfile:      p.Profile,
		service.LabelAlloc:     task.GetAllocId(),
		service.LabelAllocDir:  task.GetAllocDir(),
		service.LabelTask:      task.GetName(),
	})
	return sandbox.Config{
		ID:         sandboxID(task.GetId()),
		Role:       sandbox.Task,
		Lifetime:   sandbox.Detached,
		Labels:     labels,
		Plan:       p,
		Copies:     []sandbox.Copy{{From: filepath.Join(taskDir, "local"), To: "/local"}},
		FilesDir:   taskDir,
		Vault:      login,
		Payer:      payer,
		Network:    task.GetNetworkIsolation().GetPath(),
		Ports:      ports,
		CPUSet:     task.GetResources().GetLinux().GetCpusetCpus(),
		SharedCPUs: sharedCPUs(task),
	}, nil
}

// metaOf returns a task's meta, of which Nomad tells a driver only in variables: each key once as
// it is written, and once in upper case. A variable that lacks its twin is from an env or a
// template block, where it may be a secret.
func metaOf(env map[string]string) map[string]string {
	meta := map[string]string{}
	for name, value := range env {
		if key, isMeta := strings.CutPrefix(name, "NOMAD_META_"); isMeta && env[strings.ToUpper(name)] == value {
			meta[key] = value
		}
	}
	return meta
}

// payerOf names a task by its allocation's name, such as job.group[0], which a replacement keeps.
// Nomad gives that only in the environment. An author who overrides it gains no more than by
// submitting another job: the namespace and the job, which shared budgets go by, are Nomad's own fields.
func payerOf(task *pb.TaskConfig) (payer plan.Payer, err error) {
	payer = plan.Payer{
		Namespace: task.GetNamespace(),
		Job:       policy.ParentJob(task.GetJobId()),
		Task:      task.GetJobId() + "/" + task.GetEnv()["NOMAD_ALLOC_NAME"] + "/" + task.GetName(),
		Alloc:     task.GetAllocId(),
	}
	if voucher := task.GetEnv()[plan.VoucherVariable]; voucher != "" {
		payer.Batch, err = plan.RedeemVoucher(voucher, task.GetNamespace(), task.GetJobId(), time.Now())
		if err != nil {
			return plan.Payer{}, fmt.Errorf("refused %s: %w", plan.VoucherVariable, err)
		}
	}
	return payer, nil
}

// moveNameOf names the snapshot in which a task's sandbox moves, by what the replacement of its allocation keeps.
func moveNameOf(task *pb.TaskConfig) string {
	names := []string{task.GetJobId(), task.GetEnv()["NOMAD_ALLOC_NAME"], task.GetName()}
	return fmt.Sprintf("%s%.12x", plan.MovePrefix, sha256.Sum256(fmt.Appendf(nil, "%q", names)))
}

func identityOf(task *pb.TaskConfig) *vault.Identity {
	return &vault.Identity{
		File:      filepath.Join(task.GetAllocDir(), task.GetName(), identityFile),
		AllocID:   task.GetAllocId(),
		Namespace: task.GetNamespace(),
		Task:      task.GetName(),
	}
}

// request says what a task asks of the policy.
func (n *configuredNode) request(task *pb.TaskConfig) (policy.Request, error) {
	if err := unsupported(task); err != nil {
		return policy.Request{}, err
	}
	spec, err := decode[policy.Spec](task.GetMsgpackDriverConfig())
	if err != nil {
		return policy.Request{}, fmt.Errorf("read the task's config: %w", err)
	}
	cpus, err := n.cpus(task.GetResources())
	if err != nil {
		return policy.Request{}, err
	}
	memory := task.GetResources().GetAllocated().GetMemory()
	return policy.Request{
		Spec:      spec,
		Namespace: task.GetNamespace(),
		Job:       task.GetJobId(),
		User:      task.GetUser(),
		Env:       environment(task, identityOf(task).Screen()),
		CPUs:      cpus,
		CPUShare:  task.GetResources().GetLinux().GetCpusetCpus() == "",
		Memory:    plan.Size(max(memory.GetMib(), memory.GetMaxMib())) * plan.MiB,
		Mounts:    mountsOf(task),
	}, nil
}

// unsupported names what the task asks of Nomad that a sandbox cannot be given.
func unsupported(task *pb.TaskConfig) error {
	var refused []string
	for _, device := range task.GetDevices() {
		refused = append(refused, fmt.Sprintf("device %s: no host device is passed to a sandbox", device.GetHostPath()))
	}
	if len(task.GetDevices()) == 0 && len(task.GetDeviceEnv()) > 0 { // as NVIDIA's plugin hands out GPUs
		refused = append(refused, "device: no host device is passed to a sandbox")
	}
	if dns := task.GetDns(); len(dns.GetServers())+len(dns.GetSearches())+len(dns.GetOptions()) > 0 {
		refused = append(refused, "dns: a sandbox's names are resolved as the host resolves them; remove the block from network")
	}
	for _, variable := range slices.Sorted(maps.Keys(task.GetEnv())) {
		switch {
		case variable == "VAULT_TOKEN":
			refused = append(refused, "VAULT_TOKEN in the environment: the workload must hold no secret; set env = false in the vault block")
		case strings.HasPrefix(variable, "NOMAD_TOKEN"):
			refused = append(refused, variable+" in the environment: the workload must hold no secret; set env = false in the identity block")
		}
	}
	if refused == nil {
		return nil
	}
	return errors.New("refused " + strings.Join(refused, "; refused "))
}

// cpus turns Nomad's reserved cores or MHz into a number of cores.
func (n *configuredNode) cpus(resources *pb.Resources) (float64, error) {
	if cores := resources.GetLinux().GetCpusetCpus(); cores != "" {
		return float64(strings.Count(cores, ",") + 1), nil
	}
	if n.coreMHz == 0 {
		return 0, errors.New("the speed of this node's cores is unknown: set cpu_total_compute in the Nomad client's config")
	}
	return float64(resources.GetAllocated().GetCpu().GetMhz()) / n.coreMHz, nil
}

// sharedCPUs names the cgroup in which Nomad keeps the cores that no task has reserved,
// unless the task has cores of its own. No setting of the agent moves that cgroup.
func sharedCPUs(task *pb.TaskConfig) string {
	if task.GetResources().GetLinux().GetCpusetCpus() != "" {
		return ""
	}
	if version, _ := cgroup.Version(); version == "v2" { // the supervisor reports an error
		return "nomad.slice/share.slice"
	}
	return "nomad/share"
}

// portsOf says where to listen for each of the group's ports that labels names, or
// for all of them if it is nil.
func portsOf(task *pb.TaskConfig, labels []string) (ports []sandbox.Port, err error) {
	declared := task.GetResources().GetPorts()
	for _, label := range labels {
		if !slices.ContainsFunc(declared, func(p *pb.Port) bool { return p.GetLabel() == label }) {
			return nil, fmt.Errorf("ports: the group's network block has no port %q", label)
		}
	}
	for _, port := range declared {
		if labels != nil && !slices.Contains(labels, port.GetLabel()) {
			continue
		}
		inner := innerPort(port)
		// Into a network of the group's own, Nomad forwards the host's port itself.
		listen := netip.AddrPortFrom(netip.IPv4Unspecified(), inner)
		if task.GetNetworkIsolation().GetPath() == "" {
			addr, err := netip.ParseAddr(port.GetHostIp())
			if err != nil {
				return nil, fmt.Errorf("port %s: %w", port.GetLabel(), err)
			}
			listen = netip.AddrPortFrom(addr, uint16(port.GetValue()))
		}
		ports = append(ports, sandbox.Port{Label: port.GetLabel(), Host: listen, Guest: inner})
	}
	return ports, nil
}

// innerPort returns the number on which a task listens for a port.
func innerPort(port *pb.Port) uint16 {
	if to := port.GetTo(); to > 0 { // Nomad sends 0 or -1 for a port that is not mapped to another
		return uint16(to)
	}
	return uint16(port.GetValue())
}

// groupPortsOf says where the group's servers are found.
func groupPortsOf(task *pb.TaskConfig) (ports []sandbox.GroupPort, err error) {
	for _, port := range task.GetResources().GetPorts() {
		addr, err := netip.ParseAddr(port.GetHostIp())
		if err != nil {
			return nil, fmt.Errorf("port %s: %w", port.GetLabel(), err)
		}
		host := netip.AddrPortFrom(addr, uint16(port.GetValue()))
		inner := host.Port()
		if task.GetNetworkIsolation().GetPath() != "" {
			inner = innerPort(port)
		}
		ports = append(ports, sandbox.GroupPort{Host: host, Inner: inner})
	}
	return ports, nil
}

func mountsOf(task *pb.TaskConfig) (mounts []policy.Mount) {
	for _, m := range task.GetMounts() {
		mounts = append(mounts, policy.Mount{HostPath: m.GetHostPath(), Destination: m.GetTaskPath(), ReadOnly: m.GetReadonly()})
	}
	return mounts
}

// checkVolumes tries each volume, so that a bad one is refused before anything is pulled.
func checkVolumes(volumes []plan.Volume) error {
	for _, v := range volumes {
		dir, err := sandbox.VolumeCopy(v).OpenWithin()
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
			return fmt.Errorf("volume_mount: %q is not a directory on this node", v.HostPath)
		case err != nil:
			return fmt.Errorf("volume_mount: %q must stay within %q, through relative links if any: %w", v.HostPath, v.Within, err)
		}
		dir.Close()
	}
	return nil
}
