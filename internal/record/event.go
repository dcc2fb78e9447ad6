package record

import "time"

// A Source says who saw an event.
type Source string

// Events from the guest are only as trustworthy as the guest's kernel.
const (
	Host  Source = "host"
	Guest Source = "guest"
)

// A Type says what an event is about, and so which of its fields are set.
type Type string

// The types of event.
const (
	TypeStart      Type = "start"      // the workload is about to run
	TypeExec       Type = "exec"       // a program was started
	TypeNet        Type = "net"        // a connection or request was allowed or denied
	TypeHTTP       Type = "http"       // an intercepted request was answered
	TypeCredential Type = "credential" // a credential's source was opened, failed or was revoked
	TypeSession    Type = "session"    // a command was started from outside
	TypeLimit      Type = "limit"      // a limit was reached
	TypeLost       Type = "lost"       // events happened that are not in the log
	TypeEnd        Type = "end"        // the sandbox is gone; always the last event
)

// The verdicts of a net event.
const (
	Allow = "allow"
	Deny  = "deny"
)

// An Event is one line of the audit log. The log fills in Seq, Time and Prev.
type Event struct {
	Seq    uint64    `json:"seq"`
	Time   time.Time `json:"time"`
	Type   Type      `json:"type"`
	Source Source    `json:"source"`

	// Programs.
	Argv      []string `json:"argv,omitempty"`
	Path      string   `json:"path,omitempty"` // of the program, or of a request without its query
	PID       uint32   `json:"pid,omitempty"`
	PPID      uint32   `json:"ppid,omitempty"`
	UID       *uint32  `json:"uid,omitempty"`
	Truncated bool     `json:"truncated,omitempty"`

	// Connections and requests.
	Host       string `json:"host,omitempty"`
	Port       uint16 `json:"port,omitempty"`
	Verdict    string `json:"verdict,omitempty"`
	Method     string `json:"method,omitempty"`
	Status     int    `json:"status,omitempty"`
	Credential string `json:"credential,omitempty"` // a name, never a value

	// Life cycle.
	Limit    string  `json:"limit,omitempty"`
	Count    uint64  `json:"count,omitempty"`
	Outcome  Outcome `json:"outcome,omitempty"`
	ExitCode *int    `json:"exit_code,omitempty"`

	Reason string `json:"reason,omitempty"`
	Prev   string `json:"prev"`
}
