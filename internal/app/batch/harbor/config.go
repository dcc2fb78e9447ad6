package harbor

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A config is a task.toml, as Harbor 0.26 defines it.
type config struct {
	// These only describe the task.
	SchemaVersion any            `toml:"schema_version"`
	Version       any            `toml:"version"`
	Source        string         `toml:"source"`
	Task          map[string]any `toml:"task"`
	Metadata      map[string]any `toml:"metadata"`

	Environment environmentConfig `toml:"environment"`
	Agent       phaseConfig       `toml:"agent"`
	Verifier    verifierConfig    `toml:"verifier"`
	Solution    struct {
		Env map[string]string `toml:"env"`
	} `toml:"solution"`
	Steps     []stepConfig `toml:"steps"`
	Strategy  string       `toml:"multi_step_reward_strategy"`
	Artifacts []any        `toml:"artifacts"`
}

type networkConfig struct {
	Mode  string   `toml:"network_mode"`
	Hosts []string `toml:"allowed_hosts"`
}

type environmentConfig struct {
	networkConfig
	Image        string            `toml:"docker_image"`
	BuildTimeout *float64          `toml:"build_timeout_sec"`
	CPUs         *float64          `toml:"cpus"`
	MemoryMB     *float64          `toml:"memory_mb"`
	StorageMB    *float64          `toml:"storage_mb"`
	Workdir      string            `toml:"workdir"`
	Env          map[string]string `toml:"env"`
	Healthcheck  *healthConfig     `toml:"healthcheck"`

	// Older tasks have these.
	Memory        string `toml:"memory"`
	Storage       string `toml:"storage"`
	AllowInternet *bool  `toml:"allow_internet"`

	// These are read only to be refused.
	OS         string         `toml:"os"`
	GPUs       int            `toml:"gpus"`
	GPUTypes   []string       `toml:"gpu_types"`
	TPU        map[string]any `toml:"tpu"`
	MCPServers []any          `toml:"mcp_servers"`
	SkillsDir  string         `toml:"skills_dir"`
}

type healthConfig struct {
	Command       string   `toml:"command"`
	Interval      *float64 `toml:"interval_sec"`
	Timeout       *float64 `toml:"timeout_sec"`
	StartPeriod   *float64 `toml:"start_period_sec"`
	StartInterval *float64 `toml:"start_interval_sec"`
	Retries       *int     `toml:"retries"`
}

type phaseConfig struct {
	networkConfig
	Timeout *float64 `toml:"timeout_sec"`
	User    any      `toml:"user"`
}

type verifierConfig struct {
	phaseConfig
	Env         map[string]string  `toml:"env"`
	Mode        string             `toml:"environment_mode"`
	Environment *environmentConfig `toml:"environment"`
	Collect     []struct {
		Command string   `toml:"command"`
		Service string   `toml:"service"`
		Timeout *float64 `toml:"timeout_sec"`
		User    any      `toml:"user"`
	} `toml:"collect"`
}

type stepConfig struct {
	Name        string         `toml:"name"`
	Agent       phaseConfig    `toml:"agent"`
	Verifier    verifierConfig `toml:"verifier"`
	MinReward   any            `toml:"min_reward"`
	Healthcheck *healthConfig  `toml:"healthcheck"`
	Artifacts   []any          `toml:"artifacts"`
}

// decodeTOML refuses a key that v lacks. Harbor skips those, but one may be a misspelt limit.
func decodeTOML(text []byte, v any) error {
	err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(v)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return fmt.Errorf("line %d: %.100q is no setting of Harbor 0.26: correct it, or move it under [metadata]", line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		source := bytes.TrimSpace(bytes.Split(text, []byte("\n"))[line-1])
		reason := strings.TrimPrefix(bad.Error(), "toml: ")
		if strings.Contains(reason, "struct field") { // which goes on to name a type of Go's
			reason = "the value is of the wrong type, such as a number in quotes"
		}
		return fmt.Errorf("line %d, %.100q: %.200s", line, source, printable.String(reason))
	}
	return err
}

// positive returns the value of a setting, or 0 if it is not set.
func (l *loader) positive(setting string, value *float64) float64 {
	const most = 1e9
	if value == nil {
		return 0
	}
	if !(*value > 0 && *value <= most) {
		l.refuse(setting, "%g is not above 0 and at most %g", *value, most)
		return 0
	}
	return *value
}

// timeout returns a time limit, which cannot be zero.
func (l *loader) timeout(setting string, seconds *float64, otherwise time.Duration) time.Duration {
	if seconds == nil {
		return otherwise
	}
	return time.Duration(math.Ceil(l.positive(setting, seconds) * float64(time.Second)))
}

// pause is like timeout, for a time that can be zero.
func (l *loader) pause(setting string, seconds *float64, otherwise time.Duration) time.Duration {
	if seconds != nil && *seconds == 0 {
		return 0
	}
	return l.timeout(setting, seconds, otherwise)
}

// size reads a setting such as memory_mb, and its older form, such as memory = "2G".
func (l *loader) size(setting string, megabytes *float64, older string) plan.Size {
	if text := strings.ToUpper(strings.TrimSpace(older)); text != "" {
		unit := map[byte]float64{'G': 1024, 'M': 1, 'K': 1.0 / 1024}[text[len(text)-1]]
		number, err := strconv.ParseFloat(strings.TrimSpace(text[:len(text)-1]), 64)
		value := math.Floor(number * unit)
		if err != nil || unit == 0 {
			l.refuse(setting, `%.100q is not a size such as "2G" or "512M"`, older)
			return 0
		}
		if megabytes != nil && *megabytes != value {
			l.refuse(setting, "it disagrees with %s_mb", setting)
		}
		megabytes = &value
	}
	return plan.Size(l.positive(setting+"_mb", megabytes)) * plan.MiB
}

// user reads a name or a number.
func (l *loader) user(setting string, value any) string {
	switch value.(type) {
	case nil:
	case string, int64:
		return fmt.Sprint(value)
	default:
		l.refuse(setting, "write a name or a number")
	}
	return ""
}

// minReward reads a number, which is for the reward named "reward", or a table of numbers.
func (l *loader) minReward(setting string, value any) map[string]float64 {
	table, isTable := value.(map[string]any)
	if !isTable && value != nil {
		table = map[string]any{"reward": value}
	}
	least := map[string]float64{}
	for name, value := range table {
		switch number := value.(type) {
		case int64:
			least[name] = float64(number)
		case float64:
			least[name] = number
		default:
			l.refuse(setting, "write a number, or a table of numbers")
		}
	}
	return least
}
