package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Below leastFree not even the probe's sandbox fits, and below littleFree few real ones do.
const leastFree, littleFree = 64 * plan.MiB, 4 * plan.GiB

// examineStateDir makes the state directory if need be, and says whether sandboxes can live there.
func examineStateDir(host sandbox.Host) Finding {
	dir := cmp.Or(host.StateDir, sandbox.DefaultStateDir)
	finding := func(status Status, format string, args ...any) Finding {
		return Finding{status, "state directory", fmt.Sprintf(format, args...)}
	}
	if err := tryWrite(dir); err != nil {
		return finding(Fail, "%v; make %s a directory on a writable filesystem, or choose another with --state-dir", err, dir)
	}
	if err := embedded.CheckExec(dir); err != nil {
		return finding(Fail, "%v", err)
	}
	var (
		fs   unix.Statfs_t
		stat unix.Stat_t
	)
	if err := errors.Join(unix.Statfs(dir, &fs), unix.Stat(dir, &stat)); err != nil {
		return finding(Fail, "examine %s: %v; choose another with --state-dir", dir, err)
	}
	free := plan.Size(fs.Bavail) * plan.Size(fs.Bsize) &^ (plan.MiB - 1)
	const makeRoom = "run `paddock gc`, or give it a larger filesystem"
	switch {
	case free < leastFree:
		return finding(Fail, "%s has only %s free; %s", dir, free, makeRoom)
	case stat.Uid != 0 || stat.Mode&0o022 != 0:
		return finding(Warn, "others than root can write to %s, and root runs programs from it; give it to root, with mode 700", dir)
	case fs.Type == unix.TMPFS_MAGIC:
		return finding(Warn, "%s is a tmpfs, so disks take memory and records go at a reboot; put it on a disk", dir)
	case free < littleFree:
		return finding(Warn, "%s has only %s free, and each sandbox reserves its whole disk limit; %s", dir, free, makeRoom)
	}
	return finding(OK, "%s has %.1fGiB free", dir, float64(free)/float64(plan.GiB))
}

func tryWrite(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, ".doctor-")
	if err != nil {
		return err
	}
	return errors.Join(f.Close(), os.Remove(f.Name()))
}
