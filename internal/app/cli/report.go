package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	htmlreport "github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func reportCommand() *cobra.Command {
	var (
		keys          keyring
		output, table string
	)
	cmd := &cobra.Command{
		Use:   "report RECORD|BATCH_DIR",
		Short: "Write a record, or the results of a batch, as an HTML page",
		Long:  "Write a page about a run. If its record was tampered with, the page says so and the\nstatus is 1.\n\n" + recordHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := batch.ReadManifest(args[0]); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
				return reportBatch(cmd, args[0], output, table, keys)
			} else if table != "" {
				return fmt.Errorf("--csv is for a batch's directory, which %s is not", args[0])
			}
			files, err := openRecord(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			expected, err := keys.expected(files, cmd.Flags())
			if errors.Is(err, errNoNodeKey) {
				say(err.Error()) // and the page says that the key was not checked
			} else if err != nil {
				return err
			}
			var page htmlreport.Report
			finding, err := files.Inspect(expected, page.Add)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			if err := writeOutput(cmd, output, func(w io.Writer) error { return page.Write(w, args[0], finding) }); err != nil {
				return err
			}
			if finding.Condition == record.Tampered {
				say(finding.String())
				return exitStatus(exitNo)
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "report.html", "write to `FILE`, or with - to standard output; a batch's goes in its directory")
	cmd.Flags().StringVar(&table, "csv", "", "also write a batch's results as a table, to `FILE` or with - to standard output")
	keys.declare(cmd.Flags())
	return cmd
}

// writeOutput fills a file that is as private as a record, or standard output if path is "-".
func writeOutput(cmd *cobra.Command, path string, fill func(io.Writer) error) error {
	write := func(w io.Writer) error {
		buffer := bufio.NewWriter(w)
		return errors.Join(fill(buffer), buffer.Flush())
	}
	if path == "-" {
		return write(cmd.OutOrStdout())
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(write(file), file.Close()); err != nil {
		return err
	}
	say("wrote " + path)
	return nil
}
