package plan

import (
	"maps"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// harmlessName matches the variables whose meaning is known, and is not that of a secret.
var harmlessName = lazy.Regexp(`^(?:` + strings.Join([]string{
	`PATH|HOME|USER|LOGNAME|SHELL|PWD|TMPDIR|HOSTNAME|TZ|TERM|LANG|LANGUAGE|LC_(?:ALL|COLLATE|CTYPE|MESSAGES|NUMERIC|TIME)`,
	`DEBIAN_FRONTEND|LD_LIBRARY_PATH|PYTHONPATH|PYTHONHASHSEED|VIRTUAL_ENV|NODE_ENV|NODE_PATH|GOPATH|JAVA_HOME|CARGO_HOME|PGSSLROOTCERT`,
	`PADDOCK_(?:TASK|TRIAL|SEED|SCORE)`,
	`NOMAD_(?:(?:SHORT_)?ALLOC_(?:ID|NAME|INDEX|DIR)|(?:TASK|SECRETS)_DIR|JOB_(?:ID|NAME|PARENT_ID)|(?:GROUP|TASK)_NAME)`,
	`NOMAD_(?:NAMESPACE|REGION|DC|PARENT_CGROUP|CPU_(?:LIMIT|CORES)|MEMORY_(?:MAX_)?LIMIT|(?:HOST_|ALLOC_)?(?:IP|PORT|ADDR)_.+)`,
}, "|") + `)$`)

// HarmlessEnv returns the variables whose values are known not to be secret: those with a
// well-known name, switches, and the placeholders of credentials. No other value is stored
// beyond its sandbox's life.
func (p Plan) HarmlessEnv() map[string]string {
	env := maps.Clone(p.Env)
	maps.DeleteFunc(env, func(name, value string) bool {
		isSwitch := slices.Contains([]string{"", "0", "1", "true", "false"}, value)
		isPlaceholder := slices.ContainsFunc(p.Credentials, func(c Credential) bool { return value == c.Placeholder() })
		return !isSwitch && !isPlaceholder && !harmlessName.MatchString(name)
	})
	return env
}
