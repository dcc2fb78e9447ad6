package cli

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
)

// jobFlags read a job file as the same flags of `nomad job run` do.
type jobFlags struct {
	variables jobspec.Variables
	namespace string
}

func (j *jobFlags) declare(flags *pflag.FlagSet) {
	flags.StringArrayVar(&j.variables.Assignments, "var", nil, "set a job's variable: `NAME=VALUE`")
	flags.StringArrayVar(&j.variables.Files, "var-file", nil, "read a job's variables from `FILE`")
	flags.StringVar(&j.namespace, "namespace", "", "the namespace `NAME` of a job that names none (default: $NOMAD_NAMESPACE, or default)")
}

func (j *jobFlags) load(path string) (*jobspec.File, error) {
	j.variables.Environ = os.Environ()
	file, err := jobspec.Load(path, j.variables)
	if err == nil && file.Job.Namespace == nil {
		file.Job.Namespace = new(cmp.Or(j.namespace, os.Getenv("NOMAD_NAMESPACE")))
	}
	return file, err
}

// withNomadSpelling lets the policy commands take jobFlags with one dash, as nomad does.
func withNomadSpelling(args []string) []string {
	if len(args) == 0 || args[0] != "policy" {
		return args
	}
	args = slices.Clone(args)
	for i, arg := range args {
		switch name, _, _ := strings.Cut(arg, "="); name {
		case "--":
			return args
		case "-var", "-var-file", "-namespace":
			args[i] = "-" + arg
		}
	}
	return args
}
