package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/app/build/dockerfile"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// borrowFlags gives a command those of the options' flags that name a store, and the named others.
func (o *startOptions) borrowFlags(flags *pflag.FlagSet, others ...string) {
	names := slices.Concat(others, []string{"nomad", "namespace", "state-dir"})
	all := pflag.NewFlagSet("", pflag.ContinueOnError)
	o.declare(all)
	all.VisitAll(func(flag *pflag.Flag) {
		if slices.Contains(names, flag.Name) {
			flags.AddFlag(flag)
		}
	})
	flags.SortFlags, o.imageOptional = false, true
}

type buildOptions struct {
	startOptions
	build       dockerfile.Options
	args, bases []string
	asJSON      bool
}

func buildCommand() *cobra.Command {
	var o buildOptions
	cmd := &cobra.Command{
		Use:   "build [-f FILE] -t NAME [--nomad] [flags] DIR",
		Short: "Build a Dockerfile in sandboxes, as an image for --image",
		Long: `Build a Dockerfile, with no Docker daemon. Each step runs in a sandbox under the policy, leaves a
record, and is cached. As in any sandbox, a RUN reaches only the hosts that you allow.`,
		Example: "  paddock build -t app --allow @pypi .\n  paddock run --image app",
		Args:    cobra.ExactArgs(1),
		RunE:    o.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&o.build.Name, "tag", "t", "", "name the image `NAME[:TAG]`")
	flags.StringVarP(&o.build.File, "file", "f", "", "read the Dockerfile from `FILE` (default DIR/Dockerfile)")
	flags.StringVar(&o.build.Target, "target", "", "build the stage `NAME`, and not the last")
	flags.StringArrayVar(&o.args, "build-arg", nil, "set an ARG, as `K=V`, or pass on your own K")
	flags.StringArrayVar(&o.bases, "base", nil, "where the Dockerfile names an image, use another, as `NAME=REF`")
	flags.BoolVar(&o.build.NoCache, "no-cache", false, "run every step again")
	flags.BoolVar(&o.asJSON, "json", false, "describe the image as JSON")
	o.borrowFlags(flags, "isolation", "policy", "node-pool", "constraint",
		"allow", "deny", "passthrough", "as-of", "mirror", "allow-private", "observe", "credential",
		"cpus", "memory", "disk", "pids", "timeout", "cpu-time", "audit", "deny-syscall", "privileged",
		"upstream-ca", "upstream-proxy", "no-proxy", "registry-mirror", "kernel", "cloud-hypervisor", "always-boot")
	return cmd
}

func (o *buildOptions) run(cmd *cobra.Command, args []string) (err error) {
	if o.build.Name == "" {
		return errors.New("no name was given; add -t NAME")
	}
	o.build.Args, err = parseEnv(o.args)
	if err != nil {
		return errors.New(strings.Replace(err.Error(), "--env", "--build-arg", 1))
	}
	o.build.Bases, err = parseBases(o.bases)
	if err != nil {
		return err
	}
	c, request, err := o.open(cmd.Flags(), nil)
	if err != nil {
		return err
	}
	defer c.Close()
	ctx, stop := untilInterrupted(cmd.Context())
	defer stop()
	o.build.Dir, o.build.Options = args[0], build.Options{Request: request, Say: say, Output: asText(os.Stderr)}
	img, err := dockerfile.Build(ctx, c, o.build)
	if _, failed := errors.AsType[*dockerfile.Error](err); failed {
		sayError(err)
		return exitStatus(exitNo)
	}
	if err != nil {
		return err
	}
	if o.asJSON {
		return printJSON(cmd.OutOrStdout(), describeImage(img))
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), img.Ref())
	return err
}

// parseBases reads the values of --base.
func parseBases(entries []string) (bases map[string]string, err error) {
	bases = map[string]string{}
	for _, entry := range entries {
		name, ref, _ := strings.Cut(entry, "=")
		if name == "" || ref == "" {
			return nil, fmt.Errorf("--base %s: write NAME=REF", entry)
		}
		bases[name], err = policy.AbsoluteImage(ref)
		if err != nil {
			return nil, err
		}
	}
	return bases, nil
}

// A listedImage is an image as commands print it.
type listedImage struct {
	Ref string `json:"ref"`
	client.Image
}

func describeImage(img client.Image) listedImage { return listedImage{img.Ref(), img} }

func imageCommand() *cobra.Command {
	return group("image", "Manage the images that paddock build has made", imageListCommand(), imageRemoveCommand())
}

// withImages gives use the built images of the namespace that the flags name.
func (o *startOptions) withImages(cmd *cobra.Command, use func(*client.Client, policy.Request, []client.Image) error) error {
	c, request, err := o.open(cmd.Flags(), nil)
	if err != nil {
		return err
	}
	defer c.Close()
	images, err := c.Images(cmd.Context(), request.StorageNamespace())
	if err != nil && images == nil {
		return err
	}
	return errors.Join(use(c, request, images), err)
}

func imageListCommand() *cobra.Command {
	var (
		options startOptions
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List built images, newest first", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return options.withImages(cmd, func(_ *client.Client, _ policy.Request, images []client.Image) error {
				var listed []listedImage
				rows := [][]any{{"IMAGE", "SNAPSHOT", "SIZE", "CREATED", "BASE", "NODE"}}
				for _, img := range images {
					listed = append(listed, describeImage(img))
					rows = append(rows, []any{img.Ref(), img.Name, img.Size, img.CreatedAt.Local().Format(time.DateTime), img.Base, fmt.Sprintf("%.8s", img.Node)})
				}
				if asJSON {
					return printJSONList(cmd.OutOrStdout(), listed)
				}
				return printTable(cmd.OutOrStdout(), rows)
			})
		},
	}
	options.borrowFlags(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func imageRemoveCommand() *cobra.Command {
	var options startOptions
	cmd := &cobra.Command{
		Use: "rm NAME...", Aliases: []string{"remove"}, Short: "Remove built images; sandboxes that started from them go on", Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, refs []string) error {
			return options.withImages(cmd, func(c *client.Client, request policy.Request, images []client.Image) (err error) {
				for _, ref := range refs {
					name, _ := plan.ImageSnapshot(ref) // no image has a bad name
					copies := slices.DeleteFunc(slices.Clone(images), func(img client.Image) bool { return img.Name != name })
					if len(copies) == 0 {
						err = errors.Join(err, fmt.Errorf("the namespace %q has no built image %s", request.StorageNamespace(), ref))
					}
					for _, img := range copies {
						err = errors.Join(err, build.Remove(cmd.Context(), c, request, img))
					}
				}
				return err
			})
		},
	}
	options.borrowFlags(cmd.Flags(), "node-pool")
	return cmd
}
