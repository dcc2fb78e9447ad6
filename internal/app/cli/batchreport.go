package cli

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/app/batch/scoreboard"
	htmlreport "github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// reportBatch is `paddock report` for a batch's directory.
func reportBatch(cmd *cobra.Command, dir, output, table string, keys keyring) error {
	board, err := scoreboard.Read(dir)
	if err != nil {
		return err
	}
	if strings.EqualFold(filepath.Ext(output), ".csv") {
		return writeOutput(cmd, output, board.WriteCSV)
	}
	if table != "" {
		if err := writeOutput(cmd, table, board.WriteCSV); err != nil {
			return err
		}
	}
	if !cmd.Flags().Changed("output") {
		output = filepath.Join(dir, scoreboard.PageFile)
	}
	expected, err := keys.expected(nil, cmd.Flags())
	if err != nil {
		return err
	}

	var (
		pages  errgroup.Group
		broken atomic.Bool
	)
	pages.SetLimit(runtime.NumCPU())
	for _, trial := range board.Records() {
		pages.Go(func() error {
			if err := reportTrial(trial, expected); err != nil { // which is no reason to go without the rest
				say(fmt.Sprintf("%s: %v", trial, err))
				broken.Store(true)
			}
			return nil
		})
	}
	_ = pages.Wait()

	from, fromErr := filepath.Abs(filepath.Dir(output))
	to, toErr := filepath.Abs(dir)
	base, err := filepath.Rel(from, to)
	if err := errors.Join(fromErr, toErr, err); err != nil {
		return err
	}
	if err := writeOutput(cmd, output, func(w io.Writer) error { return board.WritePage(w, filepath.Base(to), base) }); err != nil {
		return err
	}
	if broken.Load() {
		return exitStatus(exitNo)
	}
	return nil
}

// reportTrial writes a record's page inside it. It is an error for that to have been tampered with.
func reportTrial(dir string, keys []record.PublicKey) error {
	var page htmlreport.Report
	finding, err := client.RecordIn(dir).Inspect(keys, page.Add)
	if err != nil {
		return err
	}
	err = atomicfile.Write(filepath.Join(dir, scoreboard.PageFile), 0o600, func(w io.Writer) error { return page.Write(w, dir, finding) })
	if err == nil && finding.Condition == record.Tampered {
		return errors.New(finding.String())
	}
	return err
}
