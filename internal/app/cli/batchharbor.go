package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/agent"
	"github.com/paddock-sandbox/paddock/internal/app/batch/harbor"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
)

// harborOptions are the flags of `paddock batch` for a directory of tasks.
type harborOptions struct {
	agent, dockerImage string
	bases              []string
}

func (o *harborOptions) declare(flags *pflag.FlagSet) {
	flags.StringVar(&o.agent, "agent", "", "give Harbor's tasks to `NAME`: oracle for their own solutions, nop, or a preset of paddock agent")
	flags.StringArrayVar(&o.bases, "base", nil, "where a Harbor task names an image, use another, as `NAME=REF`")
	flags.StringVar(&o.dockerImage, "docker-image", "docker:28-dind", "run the services of a Harbor task with the Docker and Compose of the image `REF`")
}

func refuseHarborFlags(flags *pflag.FlagSet) error {
	for _, name := range []string{"agent", "base", "docker-image"} {
		if flags.Changed(name) {
			return fmt.Errorf("--%s is only for a directory of Harbor's tasks", name)
		}
	}
	return nil
}

// loadAgent returns the agent that the flag and the command describe.
func (o *harborOptions) loadAgent(argv []string) (harbor.Agent, error) {
	switch o.agent {
	case "":
		if len(argv) == 0 {
			return harbor.Agent{}, errors.New("say who works on the tasks: --agent oracle for their own solutions, --agent with a preset, or a command after --")
		}
		return harbor.Agent{Command: argv}, nil
	case "oracle", "nop":
		if len(argv) > 0 {
			return harbor.Agent{}, fmt.Errorf("--agent %s takes no command", o.agent)
		}
		return harbor.Agent{Oracle: o.agent == "oracle"}, nil
	}
	preset, err := agent.Load(o.agent)
	return harbor.Agent{Command: slices.Concat(preset.Headless, argv), Preset: preset}, err
}

// harborBackend returns the backend for a directory of tasks. It replaces the client if a preset has credentials for this machine.
func (o *batchOptions) harborBackend(flags *pflag.FlagSet, c *client.Client, request policy.Request, argv []string) (_ *harbor.Backend, err error) {
	egress := request.Spec.Egress
	options := harbor.Options{Request: request, OnNomad: o.nomad, Patience: o.batch.Patience, HasPublic: flags.Changed("allow") || len(egress.Allow) > 0 || egress.Mode == "observe"}
	options.Agent, err = o.harbor.loadAgent(argv)
	if err != nil {
		return nil, err
	}
	options.Bases, err = parseBases(o.harbor.bases)
	if err != nil {
		return nil, err
	}
	options.DockerImage, err = policy.AbsoluteImage(o.harbor.dockerImage)
	if err != nil {
		return nil, err
	}
	if preset := options.Agent.Preset; preset.Headless != nil && !o.nomad {
		host, err := o.host.open()
		if err != nil {
			return nil, err
		}
		rules, err := preset.Policy(o.policyPath)
		if err != nil {
			return nil, err
		}
		if err := agent.CheckKeys("batch ... --agent "+o.harbor.agent, rules, preset.Request.Spec.Credentials); err != nil {
			return nil, err
		}
		c = host.verboseClient(rules)
	}
	o.harborSettings = map[string]any{"agent": options.Agent, "bases": options.Bases, "docker": options.DockerImage}
	return harbor.New(c, options)
}
