package api

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/ebpf"
)

// An AuditEvent is the start of a program, or a count of those that were missed.
type AuditEvent struct {
	Lost uint64 `json:",omitempty"`

	Path           string
	Argv           []string
	Truncated      bool `json:",omitempty"`
	PID, PPID, UID uint32
}

// WatchAudit reports an audit's events until it is flushed. RootID is the ID by
// which the audit's kernel knows the workload's root user.
func WatchAudit(audit *ebpf.Audit, rootID uint32, report func(AuditEvent)) error {
	return audit.Watch(func(e ebpf.Exec) {
		for i, arg := range e.Argv {
			e.Argv[i] = text(arg)
		}
		report(AuditEvent{
			Path: text(e.Path), Argv: e.Argv, Truncated: e.Truncated,
			PID: e.PID, PPID: e.PPID, UID: e.UID - rootID,
		})
	}, func(lost uint64) {
		report(AuditEvent{Lost: lost})
	})
}

// text makes arbitrary bytes fit for JSON, which would replace every byte that is
// not UTF-8 with the same character.
func text(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if r == utf8.RuneError && size == 1 {
			fmt.Fprintf(&b, `\x%02x`, s[0])
		} else {
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}
