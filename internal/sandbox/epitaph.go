package sandbox

import (
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// An epitaph is the outcome of a sandbox whose disk had no room for a result. It is the
// text of a link, which is short enough to need no block.

func (d Dir) epitaphPath() string { return d.join("epitaph") }

func (d Dir) writeEpitaph(r record.Result) error {
	return os.Symlink(fmt.Sprint(r.Outcome, " ", r.ExitCode, " ", r.Signal), d.epitaphPath())
}

// readEpitaph completes r, and reports whether there is one.
func (d Dir) readEpitaph(r *record.Result) bool {
	text, _ := os.Readlink(d.epitaphPath())
	_, err := fmt.Sscan(text, &r.Outcome, &r.ExitCode, &r.Signal)
	return err == nil
}
