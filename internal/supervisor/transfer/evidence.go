package transfer

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// SaveEvidence returns a new directory in parent with what a verifier judges: the patch
// that writePatch gives, and the baseline.
func (t *Transfer) SaveEvidence(ctx context.Context, guest *wire.Client, parent string, writePatch func(io.Writer) error) (string, error) {
	dir, err := os.MkdirTemp(parent, "evidence-")
	if err != nil {
		return "", err
	}
	err = atomicfile.Write(filepath.Join(dir, agent.EvidencePatch), 0o600, writePatch)
	if err == nil {
		err = t.saveBaseline(ctx, guest, filepath.Join(dir, agent.EvidenceBaseline))
	}
	if err != nil {
		return "", errors.Join(err, os.RemoveAll(dir))
	}
	return dir, nil
}

// saveBaseline checks the baseline against the digest that the guest gave before the
// command started, since the workload may have taken the guest over.
func (t *Transfer) saveBaseline(ctx context.Context, guest *wire.Client, file string) error {
	ctx, cancel := withCollectTimeout(ctx)
	defer cancel()
	want := t.layout.Load().baseline
	_, err := agent.ReadBaseline.Call(ctx, guest, wire.None{}, func(r io.Reader) error {
		return atomicfile.Write(file, 0o600, func(w io.Writer) error {
			digest := record.NewDigest("")
			if _, err := io.Copy(io.MultiWriter(w, digest), io.LimitReader(r, min(want.Size, int64(t.config.Plan.Limits.Disk)))); err != nil {
				return err
			}
			if digest.File().SHA256 != want.SHA256 {
				return errors.New("the baseline was changed while the task ran")
			}
			return nil
		})
	})
	return err
}

// sendEvidence makes the workspace of a verifier's sandbox: the baseline, then the patch,
// and then the verifier's own files.
func (t *Transfer) sendEvidence(ctx context.Context, guest *wire.Client) error {
	dir, err := agent.OpenWorkspace.Call(ctx, guest, agent.OpenRequest{Dir: t.config.Plan.Workspace.Dir(), Create: true})
	if err != nil {
		return err
	}
	if err := t.send(ctx, guest, agent.EvidenceDir, sandbox.Copy{From: t.config.Evidence}.Open); err != nil {
		return err
	}
	v := t.config.Plan.Verifier
	for _, file := range v.Files {
		if err := t.sendSource(ctx, guest, file.Source, stagingPath(dir, file.Destination)); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.Inline)) {
		if err := sendProgram(ctx, guest, stagingPath(dir, name), []byte(v.Inline[name])); err != nil {
			return fmt.Errorf("write %s: %w", name, err)
		}
	}
	if err := sendEntry(ctx, guest, path.Dir(sandbox.ScorePath), tar.TypeDir, nil); err != nil {
		return err
	}
	_, err = agent.Replay.Call(ctx, guest, dir)
	return err
}

// stagingPath returns where to send a verifier's file. One that belongs in the workspace is
// kept aside until the patch has been applied, because the patch may put anything in its way.
func stagingPath(workspaceDir, destination string) string {
	if below, inside := strings.CutPrefix(path.Clean(destination)+"/", workspaceDir+"/"); inside {
		destination = below
	}
	if path.IsAbs(destination) {
		return destination
	}
	return path.Join(agent.EvidenceDir, agent.EvidenceFiles, destination)
}
