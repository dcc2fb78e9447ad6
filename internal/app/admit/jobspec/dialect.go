package jobspec

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/hashicorp/nomad/api"
)

// dialect covers what Nomad's job language has beyond the hcl tags of its structs.
// For one block it returns a struct of further settings, and a function to call
// once all have been read. Either may be nil.
func dialect(block any, at *offsets, labelled bool) (extras any, finish func()) {
	switch b := block.(type) {
	case *api.Job:
		x := new(jobExtras)
		return x, func() { x.finish(b, at) }
	case *api.TaskGroup:
		x := new(groupExtras)
		return x, func() {
			x.applyTo(b.Tasks, at.fields["Tasks"], at)
			if b.Scaling != nil {
				b.Scaling.Type = cmp.Or(b.Scaling.Type, "horizontal")
			}
		}
	case *api.Task:
		return nil, func() { separateDefaultIdentity(b, at) }
	case *api.Constraint:
		x := new(operators)
		return x, func() { x.finish(&b.LTarget, &b.Operand, &b.RTarget) }
	case *api.Affinity:
		x := new(operators)
		return x, func() { x.finish(&b.LTarget, &b.Operand, &b.RTarget) }
	case *api.ScalingPolicy:
		if labelled {
			x := new(named)
			return x, func() { b.Type = "vertical_" + x.Name }
		}
	case *api.NetworkResource:
		return nil, func() { separateStaticPorts(b) }
	case *api.PeriodicConfig:
		return nil, func() {
			if b.Spec != nil || b.Specs != nil {
				b.SpecType = new(api.PeriodicSpecCron)
			}
		}
	case *api.Vault:
		b.Env, b.DisableFile, b.ChangeMode = new(true), new(false), new("restart")
	case *api.Template:
		b.ChangeMode, b.Perms, b.Splay = new("restart"), new("0644"), new(5*time.Second)
		b.ErrMissingKey = new(false)
	}
	return nil, nil
}

type named struct {
	Name string `hcl:",label"`
}

// groupExtras are blocks that a group or a job passes on to its tasks.
type groupExtras struct {
	Vault   *api.Vault    `hcl:"vault,block"`
	Secrets []*api.Secret `hcl:"secret,block"`
}

func (x groupExtras) applyTo(tasks []*api.Task, tasksAt, from *offsets) {
	for i, task := range tasks {
		at := tasksAt.items[i]
		if task.Vault == nil && x.Vault != nil {
			task.Vault = x.Vault
			at.set("Vault", from.fields["Vault"])
		}
		for j, secret := range x.Secrets {
			task.Secrets = append(task.Secrets, secret)
			at.add("Secrets", from.fields["Secrets"].items[j])
		}
	}
}

type jobExtras struct {
	Label   string        `hcl:",label"`
	Vault   *api.Vault    `hcl:"vault,block"`
	Secrets []*api.Secret `hcl:"secret,block"`
	// Tasks are outside any group, and each gets one.
	Tasks []*api.Task `hcl:"task,block"`
}

func (x *jobExtras) finish(job *api.Job, at *offsets) {
	job.ID = cmp.Or(job.ID, &x.Label)
	job.Name = cmp.Or(job.Name, &x.Label)

	groupsAt := cmp.Or(at.fields["TaskGroups"], &offsets{offset: at.offset})
	at.set("TaskGroups", groupsAt)
	for i, task := range x.Tasks {
		taskAt := at.fields["Tasks"].items[i]
		groupAt := &offsets{offset: taskAt.offset}
		groupAt.add("Tasks", taskAt)
		job.TaskGroups = slices.Insert(job.TaskGroups, i, &api.TaskGroup{Name: &task.Name, Tasks: []*api.Task{task}})
		groupsAt.items = slices.Insert(groupsAt.items, i, groupAt)
	}
	for i, group := range job.TaskGroups {
		groupExtras{x.Vault, x.Secrets}.applyTo(group.Tasks, groupsAt.items[i].fields["Tasks"], at)
	}
}

func separateDefaultIdentity(task *api.Task, at *offsets) {
	i := slices.IndexFunc(task.Identities, func(id *api.WorkloadIdentity) bool { return id.Name == "" || id.Name == "default" })
	if i < 0 {
		return
	}
	all := at.fields["Identities"]
	task.Identity = task.Identities[i]
	at.set("Identity", all.items[i])
	task.Identities, all.items = slices.Delete(task.Identities, i, i+1), slices.Delete(all.items, i, i+1)
}

func separateStaticPorts(network *api.NetworkResource) {
	ports := network.DynamicPorts
	network.DynamicPorts = nil
	for _, port := range ports {
		if port.Value > 0 {
			network.ReservedPorts = append(network.ReservedPorts, port)
		} else {
			network.DynamicPorts = append(network.DynamicPorts, port)
		}
	}
}

// operators are the short forms of a constraint or an affinity.
type operators struct {
	Version          string `hcl:"version,optional"`
	Semver           string `hcl:"semver,optional"`
	Regexp           string `hcl:"regexp,optional"`
	SetContains      string `hcl:"set_contains,optional"`
	SetContainsAll   string `hcl:"set_contains_all,optional"`
	SetContainsAny   string `hcl:"set_contains_any,optional"`
	DistinctProperty string `hcl:"distinct_property,optional"`
	DistinctHosts    *bool  `hcl:"distinct_hosts,optional"`
}

func (x *operators) finish(attribute, operator, value *string) {
	*operator = cmp.Or(*operator, "=")
	for _, short := range [][2]string{
		{"version", x.Version}, {"semver", x.Semver}, {"regexp", x.Regexp},
		{"set_contains", x.SetContains}, {"set_contains_all", x.SetContainsAll}, {"set_contains_any", x.SetContainsAny},
	} {
		if short[1] != "" {
			*operator, *value = short[0], short[1]
		}
	}
	if x.DistinctProperty != "" {
		*operator, *attribute = api.ConstraintDistinctProperty, x.DistinctProperty
	}
	if x.DistinctHosts != nil {
		*operator, *value = api.ConstraintDistinctHosts, strconv.FormatBool(*x.DistinctHosts)
	}
}
