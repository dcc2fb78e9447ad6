package sandbox

import (
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// outcomePath names a symbolic link whose text is the outcome of a sandbox whose disk had
// no room for a result. So short a link needs no block. Its name is part of the format.
func (d Dir) outcomePath() string { return d.join("epitaph") }

func (d Dir) writeOutcome(r record.Result) error {
	return os.Symlink(fmt.Sprint(r.Outcome, " ", r.ExitCode, " ", r.Signal), d.outcomePath())
}

// readOutcome completes r from the link, and reports whether there is one.
func (d Dir) readOutcome(r *record.Result) bool {
	text, _ := os.Readlink(d.outcomePath())
	_, err := fmt.Sscan(text, &r.Outcome, &r.ExitCode, &r.Signal)
	return err == nil
}
