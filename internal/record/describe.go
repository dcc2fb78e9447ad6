package record

import (
	"fmt"
	"net"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/printable"
)

// Summary says what happened, in one line that is safe for a terminal.
func (e Event) Summary() string {
	endpoint := net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
	var text string
	switch e.Type {
	case TypeExec, TypeSession:
		text = printable.Command(e.Argv)
		if e.Truncated {
			text += " ..."
		}
		if e.UID != nil {
			text += fmt.Sprintf("  (pid %d, uid %d)", e.PID, *e.UID)
		}
	case TypeNet:
		text = e.Verdict + " " + endpoint
	case TypeHTTP:
		text = fmt.Sprintf("%s %s%s -> %d", e.Method, endpoint, e.Path, e.Status)
		if e.Credential != "" {
			text += ", with credential " + e.Credential
		}
	case TypeLimit:
		text = e.Limit
	case TypeLost:
		text = fmt.Sprintf("%d events", e.Count)
	case TypeEnd:
		text = string(e.Outcome)
		if e.ExitCode != nil {
			text += fmt.Sprintf(", status %d", *e.ExitCode)
		}
	}
	if text != "" && e.Reason != "" {
		text += ": "
	}
	return printable.String(text + e.Reason)
}
