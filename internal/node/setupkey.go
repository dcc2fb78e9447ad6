package node

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// setupKey is a hash of everything that the result of a set-up can depend on, except the network.
func setupKey(ctx context.Context, host sandbox.Host, config sandbox.Config, diskOnly bool) (string, error) {
	p := config.Plan
	// An edit of the policy that matters shows elsewhere in the plan, and these limits only
	// decide whether there is a result.
	p.PolicyHash, p.MaxSandboxes, p.Storage.Quota = "", 0, plan.Quota{}
	p.Limits.Timeout, p.Limits.CPUTime, p.Limits.Output = 0, 0, 0
	facts := []any{p, config.Image.Relocate(filepath.Base), config.From, diskOnly}
	if p.Isolation != plan.Namespace && !diskOnly {
		facts = append(facts, machineStamp(host, p.Isolation))
	}

	sum := sha256.New()
	if err := json.NewEncoder(sum).Encode(facts); err != nil {
		return "", err
	}
	copies := slices.Clone(config.Copies)
	for _, v := range p.Volumes {
		copies = append(copies, sandbox.VolumeCopy(v))
	}
	for _, c := range copies {
		fmt.Fprintf(sum, "copy %q\n", c.To)
		if err := hashCopy(ctx, sum, c, p.Limits.Disk); err != nil {
			return "", fmt.Errorf("read the files for %s: %w", c.To, err)
		}
	}
	if err := config.DigestFiles(sum); err != nil {
		return "", err
	}
	if err := hashCommit(sum, config); err != nil {
		return "", fmt.Errorf("read the workspace's commit: %w", err)
	}
	return fmt.Sprintf("%x", sum.Sum(nil)[:16]), nil
}

// hashCommit writes the commit of a local workspace. It matters even if the files are the
// same, because the task's patch is made against the commit that the set-up had.
func hashCommit(w io.Writer, config sandbox.Config) error {
	if config.Plan.Workspace == nil || config.Plan.Workspace.Local == "" {
		return nil
	}
	dir, err := config.OpenSource(config.Plan.Workspace.Local)
	if err != nil {
		return err
	}
	defer dir.Close()
	root, err := os.OpenRoot(tartree.Path(dir.File))
	if err != nil {
		return err
	}
	defer root.Close()
	_, err = io.WriteString(w, workspace.Tree{Root: root}.Commit())
	return err
}

// machineStamp changes when an upgrade leaves saved memory of no use.
func machineStamp(host sandbox.Host, isolation plan.Isolation) string {
	// If either fails, the set-up will fail too, with the reason.
	stamp, _ := IsolationVersion(host, isolation)
	guest, _ := kernel.Find(host.Kernel)
	for _, path := range []string{"/proc/self/exe", guest.Image} {
		if info, err := os.Stat(path); err == nil {
			stamp += fmt.Sprintln(info.Size(), info.ModTime().UnixNano())
		}
	}
	return stamp
}

// hashCopy writes the names, modes and contents of a directory's files, but not their
// times, which differ in every allocation.
func hashCopy(ctx context.Context, w io.Writer, c sandbox.Copy, room plan.Size) error {
	root, err := c.Open()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer root.Close()
	return tartree.Walk(ctx, root.File, func(name string, f *os.File, info fs.FileInfo) error {
		if info.Mode().IsRegular() {
			room -= plan.Size(info.Size())
			if room < 0 {
				return errors.New("they do not fit in the disk limit")
			}
		}
		return hashFile(w, name, f, info)
	})
}

func hashFile(w io.Writer, name string, f *os.File, info fs.FileInfo) error {
	fmt.Fprintf(w, "%q %v\n", name, info.Mode())
	switch info.Mode().Type() {
	case fs.ModeSymlink:
		target, err := tartree.Readlink(f)
		fmt.Fprintf(w, "%q\n", target)
		return err
	case 0:
		contents, err := os.Open(tartree.Path(f))
		if err != nil {
			return err
		}
		defer contents.Close()
		fmt.Fprintln(w, info.Size())
		_, err = io.CopyN(w, contents, info.Size())
		return err
	}
	return nil
}
