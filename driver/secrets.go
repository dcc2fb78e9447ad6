package driver

import (
	"fmt"
	"maps"
	"slices"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/vault"
)

// screenTask refuses a task whose environment or config holds one of Nomad's own
// secrets, under whatever name. It comes before anything quotes or stores those.
// The supervisor screens the task's files as it copies them.
func screenTask(task *pb.TaskConfig, identity *vault.Identity) error {
	screen := identity.Screen()
	for _, name := range slices.Sorted(maps.Keys(task.GetEnv())) {
		if err := screen.Check([]byte(name)); err != nil {
			return fmt.Errorf("refused the name of a variable: %w", err)
		}
		if err := screen.Check([]byte(task.GetEnv()[name])); err != nil {
			return fmt.Errorf("refused the variable %s: %w", name, err)
		}
	}
	// MessagePack holds text as it is.
	if err := screen.Check(task.GetMsgpackDriverConfig()); err != nil {
		return fmt.Errorf("refused the task's config: %w", err)
	}
	return nil
}
