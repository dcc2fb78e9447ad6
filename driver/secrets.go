package driver

import (
	"fmt"
	"maps"
	"slices"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// environment returns the variables that enter the sandbox. Nomad gives a Consul token to
// every task that has a Consul identity, as for a template, and a job cannot turn that
// off. So any variable that holds that token is left out, whereas a task whose environment
// holds one of Nomad's other secrets is refused.
func environment(task *pb.TaskConfig, screen *vault.Screen) map[string]string {
	env := maps.Clone(task.GetEnv())
	maps.DeleteFunc(env, func(name, value string) bool {
		return name == "NOMAD_SECRETS_DIR" || name == plan.VoucherVariable || name == "CONSUL_TOKEN" || name == "CONSUL_HTTP_TOKEN" || screen.HoldsConsulToken([]byte(value))
	})
	return env
}

// screenTask refuses a task whose environment or config holds one of Nomad's own
// secrets, under whatever name. It comes before anything quotes or stores those.
// The supervisor screens the task's files as it copies them.
func screenTask(task *pb.TaskConfig, identity *vault.Identity) error {
	screen := identity.Screen()
	env := environment(task, screen)
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if err := screen.Check([]byte(name)); err != nil {
			return fmt.Errorf("refused the name of a variable: %w", err)
		}
		if err := screen.Check([]byte(env[name])); err != nil {
			return fmt.Errorf("refused the variable %s: %w", name, err)
		}
	}
	// MessagePack does not escape strings, so the encoded config can be searched directly.
	if err := screen.Check(task.GetMsgpackDriverConfig()); err != nil {
		return fmt.Errorf("refused the task's config: %w", err)
	}
	return nil
}
