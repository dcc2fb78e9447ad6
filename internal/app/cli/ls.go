package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// askTimeout is how long a listing waits for a supervisor.
	askTimeout = 5 * time.Second
	maxAsked   = 16 // at once

	// The statuses of sandboxes whose supervisors gave none.
	statusUnknown control.Status = "unknown"
	statusEnded   control.Status = "ended"
)

// A listed is a sandbox as `paddock ls` shows it.
type listed struct {
	client.Info
	Status    control.Status `json:"status"`
	Isolation plan.Isolation `json:"isolation,omitempty"`
	ExpiresAt time.Time      `json:"expires_at,omitzero"`
}

func lsCommand() *cobra.Command {
	var (
		options       fleetOptions
		asJSON, quiet bool
	)
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list", "ps"}, Short: "List the sandboxes that are running", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			f, err := options.open()
			if err != nil {
				return err
			}
			defer f.Close()
			boxes, err := f.List(cmd.Context(), options.namespace)
			switch out := cmd.OutOrStdout(); {
			case boxes == nil && err != nil:
			case quiet:
				for _, box := range boxes {
					fmt.Fprintln(out, printable.String(box.Name))
				}
			case asJSON:
				err = errors.Join(err, printListJSON(out, askAll(cmd.Context(), boxes)))
			default:
				err = errors.Join(err, printListTable(out, askAll(cmd.Context(), boxes), options.nomad))
			}
			return err
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON array")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only names")
	cmd.MarkFlagsMutuallyExclusive("json", "quiet")
	return cmd
}

func askAll(ctx context.Context, boxes []*client.Sandbox) []listed {
	rows := make([]listed, len(boxes))
	var asking errgroup.Group
	asking.SetLimit(maxAsked)
	for i, box := range boxes {
		asking.Go(func() error {
			rows[i] = ask(ctx, box)
			return nil
		})
	}
	_ = asking.Wait()
	return slices.DeleteFunc(rows, func(row listed) bool { return row.Status == statusEnded })
}

func ask(ctx context.Context, box *client.Sandbox) listed {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	defer box.Disconnect()
	d, err := box.Describe(ctx)
	if errors.Is(err, wire.Ended) {
		return listed{Status: statusEnded}
	}
	return listed{box.Info, cmp.Or(d.Status, statusUnknown), d.Plan.Isolation, d.ExpiresAt}
}

// printListJSON prints an array, even of nothing, that is safe on a terminal.
func printListJSON[Row any](out io.Writer, rows []Row) error {
	text, err := json.Marshal(append([]Row{}, rows...))
	if err == nil {
		_, err = fmt.Fprintf(out, "%s\n", printable.JSON(text))
	}
	return err
}

func printListTable(out io.Writer, rows []listed, withNodes bool) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	line := func(node string, cells ...string) {
		if withNodes {
			cells = append(cells, node)
		}
		for i, cell := range cells {
			cells[i] = printable.String(cmp.Or(cell, "-"))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	line("NODE", "NAME", "ID", "NAMESPACE", "STATUS", "AGE", "LEFT", "ISOLATION", "IMAGE")
	for _, row := range rows {
		name, left := row.Name, ""
		if row.Task != "" && !row.Managed {
			name += "/" + row.Task
		}
		if !row.ExpiresAt.IsZero() {
			left = roughly(time.Until(row.ExpiresAt))
		}
		line(row.NodeName, name, fmt.Sprintf("%.8s", row.ID), row.Namespace, string(row.Status),
			roughly(time.Since(row.CreatedAt)), left, string(row.Isolation), row.Image)
	}
	return table.Flush()
}

func roughly(d time.Duration) string {
	if d < 2*time.Minute {
		return fmt.Sprintf("%.0fs", max(0, d).Seconds())
	}
	return strings.TrimSuffix(d.Round(time.Minute).String(), "0s")
}
