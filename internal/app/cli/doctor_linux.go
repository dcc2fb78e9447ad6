package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

type doctorOptions struct {
	host        hostOptions
	asJSON      bool
	policyPath  string
	credentials []string
	probes      map[string]string
}

func doctorCommand() *cobra.Command {
	var o doctorOptions
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, or a policy's credentials",
		Long: `Check each prerequisite, start a sandbox under each isolation, and say how to fix what fails.
The exit status is 0 if any isolation works, and 1 if none does.

With --policy, check that policy's credentials instead: that each secret can be read, that its
hosts accept it and, for a model, that it makes a tool call, which costs a few hundred tokens.
The exit status is 1 if any check fails, or if nothing could be checked.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			return o.run(ctx, cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&o.asJSON, "json", false, "print one JSON array")
	flags.StringVar(&o.policyPath, "policy", "", "check the credentials of the policy at `PATH`, and not this machine")
	flags.StringSliceVar(&o.credentials, "credential", nil, "check only the credential `NAME`; repeatable")
	flags.StringToStringVar(&o.probes, "probe", nil, "try a credential on a model, a /path or a database, as `NAME=WHAT`; repeatable")
	o.host.declareUpstreamCA(flags)
	o.host.declareProxy(flags)
	o.host.declareMachine(flags)
	return cmd
}

func (o doctorOptions) run(ctx context.Context, out io.Writer) error {
	host, err := o.host.host()
	if err != nil {
		return err
	}
	examine := examineMachine
	if o.policyPath != "" {
		examine = o.examineCredentials
	} else if o.credentials != nil || o.probes != nil {
		return errors.New("--credential and --probe need --policy")
	}
	var findings []doctor.Finding
	conclusion, err := examine(ctx, host, func(f doctor.Finding) {
		findings = append(findings, f)
		if !o.asJSON {
			printFinding(out, f)
		}
	})
	switch {
	case conclusion == "":
	case o.asJSON:
		if err := printJSONList(out, findings); err != nil {
			return err
		}
	default:
		fmt.Fprintf(out, "\n%s\n", conclusion)
	}
	return err
}

// examineMachine and examineCredentials return a conclusion, unless they could not begin.
func examineMachine(ctx context.Context, host sandbox.Host, report func(doctor.Finding)) (conclusion string, err error) {
	working := doctor.Examine(ctx, host, plan.Isolations(), report)
	if len(working) == 0 {
		return "No sandbox can run here yet.", exitStatus(exitNo)
	}
	return fmt.Sprintf("The strongest isolation that works here is %s.", working[0]), nil
}

func (o doctorOptions) examineCredentials(ctx context.Context, host sandbox.Host, report func(doctor.Finding)) (conclusion string, err error) {
	rules, err := policy.Load(o.policyPath)
	if err != nil {
		return "", err
	}
	all := rules.Credentials()
	for _, name := range slices.AppendSeq(slices.Clone(o.credentials), maps.Keys(o.probes)) {
		if !slices.ContainsFunc(all, func(c plan.Credential) bool { return c.Name == name }) {
			return "", fmt.Errorf("%s defines no credential %q", o.policyPath, name)
		}
	}
	counts := map[doctor.Status]int{}
	count := func(f doctor.Finding) {
		counts[f.Status]++
		report(f)
	}
	for _, c := range all {
		if o.credentials != nil && !slices.Contains(o.credentials, c.Name) {
			continue
		}
		if reasons := rules.WhyUnusable(c.Name); len(reasons) > 0 {
			count(doctor.Finding{Status: doctor.Fail, Subject: c.Name, Detail: reasons[0]})
			continue
		}
		doctor.ExamineCredential(ctx, host, c, o.probes[c.Name], count)
	}
	conclusion = fmt.Sprintf("%d passed, %d failed, and %d could not be checked.", counts[doctor.OK], counts[doctor.Fail], counts[doctor.Skip])
	switch {
	case counts[doctor.Fail] > 0:
		return conclusion, exitStatus(exitNo)
	case counts[doctor.OK] == 0:
		return "Nothing could be checked.", exitStatus(exitNo)
	}
	return conclusion, nil
}
