package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
)

// storageOptions are run's flags for snapshots and volumes.
type storageOptions struct {
	snapshot, setup string
	diskOnly        bool
	volumes         []string
}

func (o *storageOptions) declare(flags *pflag.FlagSet) {
	flags.StringVar(&o.snapshot, "snapshot", "", "start from the snapshot `NAME`, and its image")
	flags.BoolVar(&o.diskOnly, "disk-only", false, "take and save only a snapshot's files, not a VM's running processes")
	flags.StringVar(&o.setup, "setup", "", "start from the result of the shell `SCRIPT`, which runs only if this machine does not have that")
	flags.StringArrayVar(&o.volumes, "volume", nil, "mount a volume that outlives the sandbox, as `NAME:PATH[:SIZE]`")
}

func (o *storageOptions) override(spec *policy.Spec) error {
	spec.Snapshot, spec.SnapshotDiskOnly = cmp.Or(o.snapshot, spec.Snapshot), o.diskOnly || spec.SnapshotDiskOnly
	if o.setup != "" {
		spec.Setup = []string{"/bin/sh", "-c", o.setup}
	}
	if o.volumes != nil {
		spec.Volumes = nil
	}
	for _, text := range o.volumes {
		name, rest, ok := strings.Cut(text, ":")
		if !ok {
			return fmt.Errorf("--volume %s: write NAME:PATH or NAME:PATH:SIZE, such as cache:/root/.cache:2GiB", text)
		}
		if strings.ContainsRune(name, '/') || strings.HasPrefix(name, ".") {
			return fmt.Errorf("--volume %s: no host directory is shared with a sandbox; give a volume's name, or copy the directory in with --input or --workspace", text)
		}
		path, size, _ := strings.Cut(rest, ":")
		spec.Volumes = append(spec.Volumes, policy.VolumeSpec{Name: name, Path: path, Size: size})
	}
	return nil
}

// printJSON writes a value as one line.
func printJSON(w io.Writer, v any) error {
	text, err := json.Marshal(v)
	if err == nil {
		_, err = fmt.Fprintf(w, "%s\n", printable.JSON(text))
	}
	return err
}

// printRows writes a table, whose heading has tabs between its columns.
func printRows(w io.Writer, heading string, rows [][]any) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if heading != "" {
		fmt.Fprintln(table, heading)
	}
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable.String(fmt.Sprint(cell))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}
