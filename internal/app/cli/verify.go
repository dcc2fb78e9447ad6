package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func patchCommand() *cobra.Command {
	var o fleetOptions
	cmd := &cobra.Command{
		Use:   "diff SANDBOX",
		Short: "Print the changes so far in a running sandbox's workspace, as a patch",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.use(cmd.Context(), args[0], func(box *client.Sandbox) error {
				var text bytes.Buffer // so that a failure prints no part of a patch
				if _, err := box.Diff(cmd.Context(), &text); err != nil {
					return err
				}
				_, err := text.WriteTo(asText(os.Stdout))
				return err
			})
		},
	}
	o.declare(cmd.Flags())
	return cmd
}

// asText spells out what a terminal would obey, and leaves other destinations their bytes.
func asText(to *os.File) io.Writer {
	if term.IsTerminal(int(to.Fd())) {
		return textWriter{to}
	}
	return to
}

type textWriter struct{ to io.Writer }

func (w textWriter) Write(p []byte) (int, error) {
	_, err := io.WriteString(w.to, printable.Lines(string(bytes.ReplaceAll(p, []byte("\t"), []byte("    ")))))
	return len(p), err
}

func verifierCommand() *cobra.Command {
	var (
		o      fleetOptions
		spec   plan.VerifierSpec
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "verify SANDBOX [-- COMMAND [ARG]...]",
		Short: "Judge a running sandbox's changes in a fresh one; exit 0 if they pass and 1 if not",
		Long: `Run the sandbox's verifier, or COMMAND, in a fresh sandbox on the baseline plus the changes
so far. What it prints goes to standard error, and the verdict to standard output.
To check a record's seal, use "paddock audit verify".`,
		Example: "  paddock verify --file tests/hidden my-agent -- pytest tests/hidden",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var verifier *plan.VerifierSpec
			if len(args) > 1 {
				verifier = &plan.VerifierSpec{Command: args[1], Args: args[2:], Timeout: spec.Timeout}
				if verifier.Inline, err = readInline(spec.Files); err != nil {
					return err
				}
			} else if spec.Files != nil || spec.Timeout != "" {
				return errors.New("--file and --timeout go with a command: add it after --")
			}
			return o.use(cmd.Context(), args[0], func(box *client.Sandbox) error {
				verdict, err := box.Verify(cmd.Context(), verifier, asText(os.Stderr))
				if err != nil {
					return err
				}
				return printVerdict(cmd.OutOrStdout(), verdict, asJSON)
			})
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&spec.Files, "file", nil, "give COMMAND the text file or directory `SOURCE[:DESTINATION]`")
	flags.StringVar(&spec.Timeout, "timeout", "", "limit COMMAND to `DURATION` (default: the task's timeout)")
	flags.BoolVar(&asJSON, "json", false, "print the verdict as JSON")
	o.declare(flags)
	return cmd
}

func printVerdict(out io.Writer, verdict summary.Verdict, asJSON bool) error {
	text := printable.String(verdict.String())
	if asJSON {
		data, err := json.Marshal(verdict)
		if err != nil {
			return err
		}
		text = string(printable.JSON(data))
	}
	_, err := fmt.Fprintln(out, text)
	switch {
	case err != nil || verdict.Status == summary.Passed:
		return err
	case verdict.Status == summary.Failed:
		return exitStatus(exitNo)
	}
	return exitStatus(exitError)
}

// readInline reads the files of a verifier that is sent over the control stream.
func readInline(entries []string) (map[string]string, error) {
	const limit = 512 * plan.KiB
	inline, room := map[string]string{}, int64(limit)
	for _, entry := range entries {
		file := policy.ParseVerifierFile(entry)
		err := filepath.Walk(file.Source, func(name string, _ fs.FileInfo, err error) error {
			info, statErr := os.Stat(name)
			if err = errors.Join(err, statErr); err != nil || !info.Mode().IsRegular() {
				return err
			}
			if room -= info.Size(); room < 0 {
				return fmt.Errorf("the files are over the limit of %s: start the sandbox with --verifier-file instead", limit)
			}
			content, err := os.ReadFile(name)
			if !utf8.Valid(content) {
				return fmt.Errorf("%s is not text: start the sandbox with --verifier-file instead", name)
			}
			below, _ := filepath.Rel(file.Source, name) // it was found there
			inline[path.Join(file.Destination, below)] = string(content)
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("--file %s: %w", entry, err)
		}
	}
	return inline, nil
}

// keepWork gives a record to a run whose work would otherwise go with its sandbox.
func keepWork(host sandbox.Host, config *sandbox.Config) {
	if p := config.Plan; config.RecordDir == "" && config.SaveAs == nil && (p.Workspace != nil || p.Artifacts != nil || p.Verifier != nil) {
		config.RecordDir = filepath.Join(host.KeptDir(), "run", time.Now().UTC().Format("20060102T150405.000000000Z"))
	}
}

// sayHandedBack sums up what a run left in its record.
func sayHandedBack(r record.Result, dir string) {
	if _, err := os.Stat(dir); err != nil {
		return // the workspace came with a snapshot, and no record was asked for
	}
	if w := r.Workspace; w != nil && w.Patch != nil && w.Changed > 0 {
		say(fmt.Sprintf("files changed: %d, flagged: %d; to review them, run `paddock apply %s`", w.Changed, w.Flagged, dir))
	}
	if r.Plan.Artifacts != nil {
		say(fmt.Sprintf("artifacts: %d, in %s", len(r.Artifacts), filepath.Join(dir, record.ArtifactsDir)))
	}
	if r.Verifier != nil {
		say(fmt.Sprintf("verifier %s; any output is in %s", r.Verifier, filepath.Join(dir, record.VerifierOutput)))
	}
}
