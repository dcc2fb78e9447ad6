package node

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// KeepRecordsFor is how long a record is kept after its sandbox has ended, by default.
const KeepRecordsFor = 30 * plan.Day

// isExpired is the rule for a local record: one that the host keeps of a sandbox that ran
// outside Nomad. Nothing exports those, so one that holds work never expires.
func isExpired(r record.Result) bool { return !r.HasWork() && time.Since(r.EndedAt) > KeepRecordsFor }

// RemoveLocalRecords removes the local records of sandboxes that ended longer ago than age,
// with their work, and counts them in c.
func RemoveLocalRecords(h sandbox.Host, c *Pruned, age time.Duration) error {
	return removeLocalRecords(h, c, func(r record.Result) bool { return time.Since(r.EndedAt) > age }, os.RemoveAll)
}

func removeLocalRecords(h sandbox.Host, c *Pruned, unwanted func(record.Result) bool, remove func(string) error) (err error) {
	records, _ := fs.Glob(os.DirFS(h.UnattendedRecordsDir()), "*/*") // the pattern is valid
	for _, name := range records {
		dir := filepath.Join(h.UnattendedRecordsDir(), name)
		result, readErr := record.ReadResult(dir)
		if readErr != nil || !unwanted(result) || h.Holds().CheckEvidence(dir) != nil {
			continue
		}
		if removeErr := remove(dir); removeErr != nil {
			err = errors.Join(err, removeErr)
			continue
		}
		_ = os.Remove(filepath.Dir(dir)) // if that was its last
		c.Records++
	}
	return err
}
