package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/batch/scoreboard"
	"github.com/paddock-sandbox/paddock/internal/app/report"
)

// reportMemory is when garbage is collected whatever GOGC says. It is well above what a record's report keeps.
const reportMemory = 96 << 20

// reportOptions are the flags of `paddock report`.
type reportOptions struct {
	keys          trustOptions
	output, table string
}

func reportCommand() *cobra.Command {
	var o reportOptions
	cmd := &cobra.Command{
		Use:   "report RECORD|BATCH_DIR",
		Short: "Write a record, or the results of a batch, as an HTML page",
		Long:  "Write a page about a run. If its record was tampered with or sealed by an unknown key,\nthe page says so and the status is 1.\n\n" + recordHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := batch.ReadManifest(args[0]); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
				return o.reportRecord(cmd, args[0])
			}
			return o.reportBatch(cmd, args[0])
		},
	}
	cmd.Flags().StringVarP(&o.output, "output", "o", "report.html", "write to `FILE`, or with - to standard output; a batch's goes in its directory")
	cmd.Flags().StringVar(&o.table, "csv", "", "also write a batch's results as a table, to `FILE` or with - to standard output")
	o.keys.declare(cmd.Flags())
	return cmd
}

func (o *reportOptions) reportRecord(cmd *cobra.Command, name string) error {
	if o.table != "" {
		return fmt.Errorf("--csv is for a batch's directory, which %s is not", name)
	}
	found, trust, err := o.keys.open(cmd.Context(), name)
	if err != nil {
		return err
	}
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), reportMemory))
	var page report.Report
	finding, err := found.Inspect(trust, page.Add)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if err := writeOutput(cmd, o.output, func(w io.Writer) error { return page.Write(w, name, finding) }); err != nil {
		return err
	}
	if finding.IsSuspect() {
		say(finding.String())
		return exitStatus(exitNo)
	}
	return nil
}

func (o *reportOptions) reportBatch(cmd *cobra.Command, dir string) error {
	const maxSaid = 20
	trust, err := o.keys.trust(cmd.Context())
	if err != nil {
		return err
	}
	checked, err := batch.Check(dir, trust)
	if err != nil {
		return err
	}
	board, problems := scoreboard.New(dir, checked), checked.Problems
	wantsPage := !strings.EqualFold(filepath.Ext(o.output), ".csv")
	if !wantsPage {
		o.table = o.output
	}
	if o.table != "" {
		if err := writeOutput(cmd, o.table, board.WriteCSV); err != nil {
			return err
		}
	}
	if wantsPage {
		problems = slices.Concat(problems, board.WriteTrialPages(trust))
		if err := o.writeBatchPage(cmd, dir, board); err != nil {
			return err
		}
	}

	for _, problem := range problems[:min(len(problems), maxSaid)] {
		sayError(problem)
	}
	if len(problems) > maxSaid {
		say(fmt.Sprintf("and %d more problems", len(problems)-maxSaid))
	}
	if len(problems) > 0 {
		return exitStatus(exitNo)
	}
	return nil
}

func (o *reportOptions) writeBatchPage(cmd *cobra.Command, dir string, board *scoreboard.Board) error {
	if !cmd.Flags().Changed("output") {
		o.output = filepath.Join(dir, scoreboard.PageFile)
	}
	from, fromErr := filepath.Abs(filepath.Dir(o.output))
	to, toErr := filepath.Abs(dir)
	base, err := filepath.Rel(from, to)
	if err := errors.Join(fromErr, toErr, err); err != nil {
		return err
	}
	return writeOutput(cmd, o.output, func(w io.Writer) error { return board.WritePage(w, filepath.Base(to), base) })
}

// writeOutput fills a file that is as private as a record, or standard output if path is "-".
func writeOutput(cmd *cobra.Command, path string, fill func(io.Writer) error) error {
	write := func(w io.Writer) error {
		buffer := bufio.NewWriter(w)
		if err := fill(buffer); err != nil {
			return err
		}
		return buffer.Flush()
	}
	if path == "-" {
		return write(cmd.OutOrStdout())
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	writeErr := write(file)
	if err := errors.Join(writeErr, file.Close()); err != nil {
		return err
	}
	say("wrote " + path)
	return nil
}
