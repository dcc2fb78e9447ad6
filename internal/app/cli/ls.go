package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func lsCommand() *cobra.Command {
	var (
		options             clientOptions
		asJSON, quiet, kept bool
	)
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list", "ps"}, Short: "List the sandboxes that are running, and the kept disks", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := options.open()
			if err != nil {
				return err
			}
			defer c.Close()
			if kept {
				disks, listErr := c.KeptDisks(cmd.Context(), options.searchNamespace())
				return errors.Join(listErr, printKeptDisks(cmd.OutOrStdout(), disks, asJSON, quiet))
			}
			if quiet {
				boxes, err := c.List(cmd.Context(), options.searchNamespace())
				for _, box := range boxes {
					fmt.Fprintln(cmd.OutOrStdout(), printable.String(box.Name))
				}
				return err
			}
			view, listErr := c.Overview(cmd.Context(), options.searchNamespace())
			for _, gap := range view.Gaps {
				sayError(gap)
			}
			switch out := cmd.OutOrStdout(); {
			case len(view.Sandboxes) == 0 && listErr != nil:
			case asJSON:
				err = printJSONList(out, view.Sandboxes)
			default:
				err = printStatuses(out, view.Sandboxes, options.nomad)
				if disks := keptDisksAtHand(cmd.Context(), c, options.searchNamespace()); err == nil && len(disks) > 0 {
					fmt.Fprintln(out)
					err = printKeptDisks(out, disks, false, false)
				}
			}
			return errors.Join(listErr, err)
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON array")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only names")
	cmd.Flags().BoolVar(&kept, "kept", false, "list only the kept disks, which hold work that was not collected")
	cmd.MarkFlagsMutuallyExclusive("json", "quiet")
	return cmd
}

func printStatuses(out io.Writer, statuses []client.Status, withNodes bool) error {
	var rows [][]any
	withLabels := slices.ContainsFunc(statuses, func(s client.Status) bool { return formatMeta(s.Labels) != "" })
	addRow := func(node, labels string, cells ...string) {
		if withNodes {
			cells = append(cells, node)
		}
		if withLabels {
			cells = append(cells, labels)
		}
		var row []any
		for _, cell := range cells {
			row = append(row, cmp.Or(cell, "-"))
		}
		rows = append(rows, row)
	}
	addRow("NODE", "LABELS", "NAME", "ID", "NAMESPACE", "STATUS", "AGE", "LEFT", "ISOLATION", "IMAGE")
	for _, s := range statuses {
		name, left := s.Name, ""
		if s.Task != "" && !s.StartedByClient {
			name += "/" + s.Task
		}
		if !s.ExpiresAt.IsZero() {
			left = formatAge(time.Until(s.ExpiresAt))
		}
		addRow(s.NodeName, formatMeta(s.Labels), name, fmt.Sprintf("%.8s", s.ID), s.Namespace, string(s.Status),
			formatAge(time.Since(s.CreatedAt)), left, string(s.Isolation), s.Image)
	}
	return printTable(out, rows)
}

// formatMeta returns the labels that come from a job's meta, as a search takes them.
func formatMeta(labels map[string]string) string {
	var pairs []string
	for name, value := range labels {
		if key, isMeta := strings.CutPrefix(name, record.MetaPrefix); isMeta {
			pairs = append(pairs, key+"="+value)
		}
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}

// keptDisksAtHand returns the kept disks that can be listed within a few seconds. Only --kept
// says why others cannot, since a cluster need have no record server.
func keptDisksAtHand(ctx context.Context, c *client.Client, namespace string) []client.KeptDisk {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	disks, _ := c.KeptDisks(ctx, namespace)
	return disks
}

func printKeptDisks(out io.Writer, disks []client.KeptDisk, asJSON, quiet bool) error {
	switch {
	case asJSON:
		return printJSONList(out, disks)
	case quiet:
		for _, d := range disks {
			fmt.Fprintln(out, printable.String(d.Name))
		}
		return nil
	}
	rows := [][]any{{"KEPT DISK", "NAMESPACE", "AGE", "SIZE", "NODE", "RECORD"}}
	for _, d := range disks {
		record := cmp.Or(fmt.Sprintf("%.8s", d.Alloc), d.RecordDir)
		rows = append(rows, []any{d.Name, d.Namespace, formatAge(time.Since(d.CreatedAt)), d.Size, cmp.Or(d.NodeName, "-"), record})
	}
	return printTable(out, rows)
}

func formatAge(d time.Duration) string {
	if d < 2*time.Minute {
		return fmt.Sprintf("%.0fs", max(0, d).Seconds())
	}
	return strings.TrimSuffix(d.Round(time.Minute).String(), "0s")
}
