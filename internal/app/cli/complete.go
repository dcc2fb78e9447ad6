package cli

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// addCompletions has shells complete isolations, and the names of sandboxes wherever a
// command's usage says SANDBOX.
func addCompletions(cmd *cobra.Command) {
	for _, sub := range cmd.Commands() {
		addCompletions(sub)
	}
	if cmd.Flags().Lookup("isolation") != nil {
		var names []string
		for _, isolation := range plan.Isolations() {
			names = append(names, string(isolation))
		}
		// This fails only if the flag has a completion already.
		_ = cmd.RegisterFlagCompletionFunc("isolation", cobra.FixedCompletions(names, cobra.ShellCompDirectiveNoFileComp))
	}
	if cmd.ValidArgsFunction == nil && strings.Contains(cmd.Use, " SANDBOX") {
		cmd.ValidArgsFunction = completeSandbox
	}
}

func completeSandbox(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 && !strings.Contains(cmd.Use, " SANDBOX...") {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	names := slices.DeleteFunc(sandboxNames(cmd, typed), func(name string) bool { return slices.Contains(args, name) })
	return names, cobra.ShellCompDirectiveNoFileComp
}

// completeCopyArg offers the sandboxes that match as NAME:, and otherwise leaves it to the shell's files.
func completeCopyArg(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 && strings.Contains(args[0], ":") {
		return nil, cobra.ShellCompDirectiveDefault
	}
	names := sandboxNames(cmd, typed)
	if len(names) == 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	for i := range names {
		names[i] += ":"
	}
	return names, cobra.ShellCompDirectiveNoSpace
}

// sandboxNames lists the sandboxes that the flags typed so far select. A completion cannot show errors.
func sandboxNames(cmd *cobra.Command, prefix string) (names []string) {
	var o clientOptions
	o.nomad, _ = cmd.Flags().GetBool("nomad")
	o.namespace, _ = cmd.Flags().GetString("namespace")
	o.host.stateDir, _ = cmd.Flags().GetString("state-dir")
	c, err := o.open()
	if err != nil {
		return nil
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
	defer cancel()
	boxes, _ := c.List(ctx, o.searchNamespace())
	for _, box := range boxes {
		// Another author chose a job's name, and some shells evaluate what they complete.
		if strings.HasPrefix(box.Name, prefix) && plainName.MatchString(box.Name) && !slices.Contains(names, box.Name) {
			names = append(names, box.Name)
		}
	}
	return names
}

var plainName = regexp.MustCompile(`^\w[\w./-]*$`)
