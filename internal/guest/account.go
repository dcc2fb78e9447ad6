package guest

import (
	"bytes"
	"fmt"
	"maps"
	"slices"

	"github.com/moby/sys/user"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// An account is who the workload's commands run as.
type account struct {
	UID, GID int
	Groups   []int
	Home     string
}

// lookUpAccount understands what Docker's USER does: a name or number, and perhaps
// a colon and a group. It runs inside the workload's namespaces.
func lookUpAccount(spec string) (account, error) {
	// An image need not have these files.
	passwd, _ := readFile("/etc/passwd")
	group, _ := readFile("/etc/group")
	found, err := user.GetExecUser(spec, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return account{}, fmt.Errorf("user %q is not in the image: %w", spec, err)
	}
	groups := append([]int{found.Gid}, found.Sgids...)
	slices.Sort(groups)
	return account{UID: found.Uid, GID: found.Gid, Groups: slices.Compact(groups), Home: found.Home}, nil
}

// withDefaults returns a copy of env to which the defaults that it lacks are added.
func withDefaults(env, defaults map[string]string) map[string]string {
	merged := maps.Clone(defaults)
	maps.Copy(merged, env)
	return merged
}

func environ(env map[string]string) []string {
	list := make([]string, 0, len(env))
	for _, name := range slices.Sorted(maps.Keys(env)) {
		list = append(list, name+"="+env[name])
	}
	return list
}
