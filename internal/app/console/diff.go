package console

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A page shows only so much of a patch.
const (
	maxDiffBytes = 1 << 20
	maxDiffLines = 5000
)

// A diff is the start of a patch.
type diff struct {
	summary.Changes
	Lines []diffLine
	// Command is for a viewer who cannot sign.
	Command string

	start []byte
	// Cut says that there is more.
	Cut bool
}

type diffLine struct{ Class, Text string }

func (d *diff) Write(p []byte) (int, error) {
	room := maxDiffBytes - len(d.start)
	d.start, d.Cut = append(d.start, p[:min(len(p), room)]...), d.Cut || len(p) > room
	return len(p), nil
}

func (d *diff) split() {
	inHeader := false
	for line := range strings.Lines(string(d.start)) {
		if len(d.Lines) == maxDiffLines {
			d.Cut = true
			return
		}
		class := ""
		switch {
		case strings.HasPrefix(line, "diff "):
			class, inHeader = "file", true
		case strings.HasPrefix(line, "@@"):
			class, inHeader = "hunk", false
		case inHeader:
			class = "note"
		case line[0] == '+':
			class = "added"
		case line[0] == '-':
			class = "removed"
		}
		line = strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", "    ")
		d.Lines = append(d.Lines, diffLine{class, report.Text(line)})
	}
}

// leavePaused has the supervisor refuse the work that follows, if that would wake the sandbox. One
// of an earlier release can only be asked whether it is paused now.
func leavePaused(ctx context.Context, box *client.Sandbox) error {
	if err := box.LeavePaused(ctx); !errors.Is(err, wire.Unsupported) {
		return err
	}
	d, err := box.Describe(ctx)
	if err == nil && d.Status == control.Paused {
		return control.ErrPaused
	}
	return err
}

func (v *viewer) liveDiff(ctx context.Context, info client.Info) (d diff, err error) {
	err = v.use(info, func(box *client.Sandbox) error {
		if err := leavePaused(ctx, box); err != nil {
			return err
		}
		return v.asOperatorIfNeeded(ctx, box, func() (err error) {
			d = diff{}
			d.Changes, err = box.Diff(ctx, &d)
			return err
		})
	})
	if errors.Is(err, wire.Denied) && !v.canOrder() {
		d.Command = commandFor(info, "diff")
	}
	d.split()
	return d, err
}

func (v *viewer) sealedDiff(ctx context.Context, open opener) (d diff, err error) {
	found, err := open(ctx)
	if err != nil {
		return d, err
	}
	result, err := found.Result()
	if err != nil {
		return d, fmt.Errorf("the record has no result yet: %w", err)
	}
	if result.Workspace == nil {
		return d, errors.New("the task had no workspace")
	}
	d.Changes = *result.Workspace
	if d.Patch == nil {
		return d, errors.New(d.Error)
	}
	err = record.CopyFile(&d, found.Files, *d.Patch)
	d.split()
	return d, err
}
