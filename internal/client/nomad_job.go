package client

import (
	"cmp"
	"context"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	driverName = "paddock"
	// taskName names the group and the task of a job that newJob made.
	taskName = "sandbox"

	// metaLabels holds the labels of a job that a client started, as a URL's query.
	metaLabels = "paddock_labels"
	// metaDisposable is set in the job of a [Spec] that is Disposable.
	metaDisposable = "paddock_disposable"
	// metaDollar holds a dollar sign. Nomad fills in ${...} in a task's environment, once,
	// and has no other way to escape that.
	metaDollar = "paddock_dollar"

	usualCoreMHz = 2000
)

// These stand in for a profile's defaults, which only the nodes know.
const (
	DefaultCPUs   = 1
	DefaultMemory = 512 * plan.MiB
)

// newJob returns the batch job that runs a spec once, with its text taken literally. The
// job's ID is the spec's name. One CPU is mhz.
func newJob(spec Spec, mhz int) *nomad.Job {
	if spec.CPUs != 0 && !spec.CPUShare { // so that --cpus means what it does without Nomad
		spec.Spec.CPUHardLimit = true
	}
	task := &nomad.Task{
		Name: taskName, Driver: driverName, User: spec.User, Config: encodeBlock(reflect.ValueOf(spec.Spec)), Env: map[string]string{},
		Resources: &nomad.Resources{
			CPU:      new(max(1, int(cmp.Or(spec.CPUs, DefaultCPUs)*float64(mhz)))),
			MemoryMB: new(int((cmp.Or(spec.Memory, DefaultMemory) + plan.MiB - 1) / plan.MiB)),
		},
	}
	for name, value := range spec.Env {
		task.Env[name] = strings.ReplaceAll(value, "${", "${NOMAD_META_"+metaDollar+"}{")
		if task.Env[name] != value {
			task.Meta = map[string]string{metaDollar: "$"}
		}
	}
	namespace := cmp.Or(spec.Namespace, "default")
	if spec.Batch.MaxTokens > 0 {
		task.Env[plan.VoucherVariable] = spec.Batch.Voucher(namespace, spec.Name, time.Now())
	}
	if spec.Spec.Worker != nil { // it writes nothing, and Nomad lingers over logs that were never opened
		task.LogConfig = &nomad.LogConfig{Disabled: new(true)}
	}
	if len(spec.Spec.Credentials) > 0 {
		task.Identities = []*nomad.WorkloadIdentity{{
			Name: "paddock", Audience: []string{"paddock"}, TTL: 15 * time.Minute, File: true, Filepath: "private/paddock.jwt",
		}}
	}
	job := &nomad.Job{
		ID: &spec.Name, Name: &spec.Name, Namespace: &namespace, Type: new(nomad.JobTypeBatch),
		TaskGroups: []*nomad.TaskGroup{{
			Name: new(taskName), Tasks: []*nomad.Task{task},
			RestartPolicy:    &nomad.RestartPolicy{Attempts: new(0), Mode: new(nomad.RestartPolicyModeFail)},
			ReschedulePolicy: &nomad.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)},
		}},
	}
	if spec.Disposable {
		job.SetMeta(metaDisposable, "true")
	}
	if spec.NodePool != "" {
		job.NodePool = &spec.NodePool
	}
	if spec.Node != "" {
		job.Constrain(pinTo(spec.Node))
	}
	return job
}

func pinTo(node string) *nomad.Constraint { return nomad.NewConstraint("${node.unique.id}", "=", node) }

func encodeLabels(labels map[string]string) string {
	query := url.Values{"": {""}} // Nomad may drop a value that is empty
	for name, value := range labels {
		query.Set(name, value)
	}
	return query.Encode()
}

func decodeLabels(text string) map[string]string {
	query, _ := url.ParseQuery(text) // as much as can be read
	labels := map[string]string{}
	for name := range query {
		labels[name] = query.Get(name)
	}
	delete(labels, "")
	return labels
}

// encodeBlock returns a struct as a task's config block, escaped so that the node evaluates none of it.
func encodeBlock(v reflect.Value) map[string]any {
	block := map[string]any{}
	for field, value := range v.Fields() {
		if tag, ok := field.Tag.Lookup("hcl"); ok && !value.IsZero() {
			name, _, _ := strings.Cut(tag, ",")
			block[name] = encodeValue(value)
			if reflect.Indirect(value).Kind() == reflect.Struct {
				block[name] = []any{block[name]}
			}
		}
	}
	return block
}

var escaper = strings.NewReplacer("${", "$${", "%{", "%%{")

func encodeValue(v reflect.Value) any {
	v = reflect.Indirect(v)
	switch v.Kind() {
	case reflect.String:
		return escaper.Replace(v.String())
	case reflect.Int:
		return float64(v.Int()) // as it would come from JSON
	case reflect.Struct:
		return encodeBlock(v)
	case reflect.Slice:
		list := make([]any, v.Len())
		for i := range list {
			list[i] = encodeValue(v.Index(i))
		}
		return list
	default:
		return v.Interface()
	}
}

// coreMHz returns what Nomad counts as one core on the slowest node of the placement's
// pool that has the driver, so that no sandbox gets more CPUs than it asked for. To a token
// that cannot read nodes, a core is 2000 MHz.
func coreMHz(ctx context.Context, api *nomad.Client, placement Placement) int {
	stubs, _, _ := api.Nodes().List(query(ctx, ""))
	slowest := 0
	for _, stub := range stubs {
		if stub.Status != nomad.NodeStatusReady || stub.Drivers[driverName] == nil || !placement.admits(stub.NodePool) {
			continue
		}
		node, _, err := api.Nodes().Info(stub.ID, query(ctx, ""))
		if err != nil || node.NodeResources == nil {
			continue
		}
		if cores, _ := strconv.Atoi(node.Attributes["cpu.numcores"]); cores > 0 {
			mhz := int(node.NodeResources.Cpu.CpuShares) / cores
			slowest = min(cmp.Or(slowest, mhz), mhz)
		}
	}
	return cmp.Or(slowest, usualCoreMHz)
}
