package cli

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/report/compare"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func auditCommand() *cobra.Command {
	return group("audit", "Read, search and check records", showCommand(), searchCommand(), auditVerifyCommand(), auditDiffCommand())
}

func auditVerifyCommand() *cobra.Command {
	var keys trustOptions
	cmd := &cobra.Command{
		Use:   "verify RECORD",
		Short: "Check a record's hash chain and seal; exit 0 if it is intact and 1 if not",
		Long:  "Say whether a record is intact (status 0), or else unverified, unsealed or tampered with\n(status 1). Only a seal by a known key makes it intact.\n\n" + recordHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			found, trust, err := keys.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			finding, err := found.Inspect(trust, func(record.Event) {})
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			fmt.Fprintln(cmd.OutOrStdout(), printable.Lines(finding.String()))
			if finding.Condition != record.Intact {
				return exitStatus(exitNo)
			}
			return nil
		},
	}
	keys.declare(cmd.Flags())
	return cmd
}

func auditDiffCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "diff RECORD RECORD",
		Short: "Show where two runs diverge; exit 0 if they do not and 1 if they do",
		Long: `List what only the first run did (-) and what only the second did (+). Process IDs,
times, sizes, the order of events and the random names of temporary files are ignored.

` + recordHelp,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			var runs [2]*compare.Run
			for i, name := range args {
				runs[i] = compare.NewRun(name)
				finding, err := readRecord(cmd.Context(), name, runs[i].Add)
				if err != nil {
					return err
				}
				runs[i].Result = finding.Result
			}
			text, differ := compare.Diff(runs[0], runs[1])
			if _, err := fmt.Fprint(cmd.OutOrStdout(), text); err != nil || !differ {
				return err
			}
			return exitStatus(exitNo)
		},
	}
}

// followInterval is how often a record that is followed is looked at.
const followInterval = 300 * time.Millisecond

// showOptions are the flags of `paddock audit show`.
type showOptions struct {
	types, verdicts, sources []string
	text                     string
	follow, json             bool
}

func showCommand() *cobra.Command {
	var o showOptions
	cmd := &cobra.Command{
		Use:     "show RECORD",
		Short:   "Print a record's events, one a line",
		Long:    "Print the events that pass every filter, checking the hash chain but not the seal.\n\n" + recordHelp,
		Example: "  paddock audit show --follow --verdict deny 5e7f3a1c",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			err := errors.Join(
				checkChoices("type", o.types, record.Types()...),
				checkChoices("verdict", o.verdicts, record.Allow, record.Deny),
				checkChoices("source", o.sources, record.Host, record.Guest),
			)
			if err != nil {
				return err
			}
			return o.show(cmd.Context(), bufio.NewWriter(cmd.OutOrStdout()), args[0])
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&o.types, "type", nil, "show only events of `TYPE`, such as exec,file,net (default: all but usage)")
	flags.StringSliceVar(&o.verdicts, "verdict", nil, "show only events with `VERDICT`: allow or deny")
	flags.StringSliceVar(&o.sources, "source", nil, "show only events that `SOURCE` saw: host or guest")
	flags.StringVar(&o.text, "grep", "", "show only events whose description has `TEXT`, in any case")
	flags.BoolVarP(&o.follow, "follow", "f", false, "wait for more, until the sandbox has ended")
	flags.BoolVar(&o.json, "json", false, "print the log's own lines, of every type unless --type is given")
	return cmd
}

// checkChoices puts a flag's values in lower case, and refuses those that
// would quietly match nothing.
func checkChoices[T ~string](flag string, given []string, known ...T) error {
	for i, value := range given {
		given[i] = strings.ToLower(strings.TrimSpace(value))
		if !slices.Contains(known, T(given[i])) {
			return fmt.Errorf("--%s: %q is not one of %v", flag, value, known)
		}
	}
	return nil
}

func (o showOptions) wants(e record.Event) bool {
	among := func(choices []string, value string) bool { return len(choices) == 0 || slices.Contains(choices, value) }
	if e.Type == record.TypeUsage && len(o.types) == 0 && !o.json {
		return false
	}
	return among(o.types, string(e.Type)) && among(o.verdicts, e.Verdict) && among(o.sources, string(e.Source)) &&
		(o.text == "" || strings.Contains(strings.ToLower(e.Summary()), strings.ToLower(o.text)))
}

func (o showOptions) show(ctx context.Context, out *bufio.Writer, name string) error {
	files, err := openRecord(ctx, name)
	for o.follow && errors.Is(err, client.ErrNotYet) {
		time.Sleep(followInterval)
		files, err = openRecord(ctx, name)
	}
	if err != nil {
		return err
	}

	var (
		cursor record.Cursor
		first  time.Time
		ended  bool
	)
	write := func(e record.Event, line []byte) (err error) {
		if e.Seq == 1 {
			first = e.Time
		}
		ended = e.Type == record.TypeEnd
		switch {
		case !o.wants(e):
		case o.json:
			_, err = fmt.Fprintf(out, "%s\n", printable.JSON(bytes.TrimSpace(line)))
		default:
			_, err = fmt.Fprintf(out, "%8.3fs  %-5s  %-10s  %s\n", e.Time.Sub(first).Seconds(),
				printable.String(string(e.Source)), printable.String(string(e.Type)), e.Summary())
		}
		return err
	}
	for {
		err := cursor.Advance(files, write)
		if o.follow && cursor.Seq == 0 && errors.Is(err, fs.ErrNotExist) {
			err = nil // the sandbox is about to make it
		}
		if err := errors.Join(err, out.Flush()); err != nil || ended || !o.follow {
			return err
		}
		time.Sleep(followInterval)
	}
}
