package node

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// setupKey is a hash of everything that the result of a set-up can depend on, except the network.
func setupKey(host sandbox.Host, config sandbox.Config, diskOnly bool) (string, error) {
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

// machineStamp identifies the VMM, Paddock and the guest kernel. After an upgrade of any of
// them, memory that was saved before may not be restorable, so the set-up must run again.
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
