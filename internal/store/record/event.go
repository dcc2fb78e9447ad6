package record

import (
	"net"
	"strconv"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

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
	TypeStart       Type = "start"      // the workload is about to run
	TypeExec        Type = "exec"       // a program was started
	TypeExit        Type = "exit"       // a process ended: ExitCode, or Signal
	TypeFile        Type = "file"       // a file was opened or changed: Op, Path, Target, Mode, Result
	TypeSocket      Type = "socket"     // connect, bind or listen: Op, Host and Port or Path, Result
	TypeSyscall     Type = "syscall"    // a sensitive or denied system call: Syscall, Args, Path, Result, Verdict
	TypeCounts      Type = "counts"     // how often each system call was made: Calls; at level full, once, near the end
	TypeTripwire    Type = "tripwire"   // the VMM or the gateway misbehaved and the sandbox was killed: Reason
	TypeNet         Type = "net"        // a connection or request was allowed or denied
	TypeDNS         Type = "dns"        // a name was looked up for the first time: Host, Query
	TypeClose       Type = "close"      // an allowed connection ended: Host, Port, Sent, Received, Duration
	TypeUsage       Type = "usage"      // a sample of what the sandbox has consumed: Usage
	TypeHTTP        Type = "http"       // an HTTP request was answered
	TypeCredential  Type = "credential" // a credential's source was opened, failed or was revoked
	TypeLogin       Type = "login"      // the gateway logged in for the workload, or could not: Host, Port, Credential, User, Result
	TypeStatement   Type = "statement"  // SQL is about to be sent: Statement; or the server reported an error: Result
	TypeCommand     Type = "command"    // RemoteCommand is about to be sent over SSH; or it pushes or failed: Reason; or it ended: ExitCode
	TypeMasked      Type = "masked"     // a secret in a reply was masked: Host, Port, Credential
	TypeApproval    Type = "approval"   // a request began to wait for approval, or has a verdict
	TypeSession     Type = "session"    // a command was started from outside
	TypeState       Type = "state"      // the sandbox was restored, paused, resumed, reset or saved: Reason
	TypeOrder       Type = "order"      // an order was carried out, a grant expired or the policy changed: Order, By, Reason
	TypeHostRequest Type = "request"    // the workload asked for a host, or has a verdict: Approval, Host, Port, Approver, Reason
	TypeLimit       Type = "limit"      // a limit was reached
	TypeRepeat      Type = "repeat"     // Count events repeated earlier ones, and have no lines of their own
	TypeLost        Type = "lost"       // events happened that are not in the log
	TypeEnd         Type = "end"        // the sandbox is gone; always the last event
)

// Types lists every type of event.
func Types() []Type {
	return []Type{
		TypeStart, TypeExec, TypeExit, TypeFile, TypeSocket, TypeSyscall, TypeCounts, TypeTripwire, TypeNet, TypeDNS,
		TypeClose, TypeUsage, TypeHTTP, TypeLogin, TypeStatement, TypeCommand, TypeCredential, TypeMasked, TypeApproval, TypeSession, TypeState, TypeOrder, TypeHostRequest,
		TypeLimit, TypeRepeat, TypeLost, TypeEnd,
	}
}

// The verdicts of a net event.
const (
	Allow = "allow"
	Deny  = "deny"
)

// An Op says what a file or socket event did.
type Op string

// The operations on files. Path is absolute, as the process sees it.
const (
	OpRead    Op = "read"   // opened for reading; only at level full
	OpWrite   Op = "write"  // opened for writing, or truncated
	OpCreate  Op = "create" // made by opening it, or by mknod
	OpMkdir   Op = "mkdir"
	OpRemove  Op = "remove"  // a file or a directory
	OpRename  Op = "rename"  // Path became Target
	OpLink    Op = "link"    // Path is a new name for Target
	OpSymlink Op = "symlink" // Path is a new symbolic link, whose text is Target
	OpChmod   Op = "chmod"   // to Mode
	OpChown   Op = "chown"   // to the user and group in Args
	// OpSetxattr set the extended attribute named by Target, such as an access list.
	OpSetxattr Op = "setxattr"
)

// The operations on sockets.
const (
	OpConnect Op = "connect"
	OpBind    Op = "bind"
	OpListen  Op = "listen"
)

// OK is the Result of a system call that succeeded.
const OK = "ok"

// An Event is one line of the audit log. The log fills in Seq, Time and Prev.
type Event struct {
	Seq    uint64    `json:"seq"`
	Time   time.Time `json:"time"`
	Type   Type      `json:"type"`
	Source Source    `json:"source"`
	// Untrusted marks what a guest reported while its workload was privileged, and
	// so able to forge or withhold events.
	Untrusted bool `json:"untrusted,omitempty"`

	// Programs.
	Argv      []string `json:"argv,omitempty"`
	Path      string   `json:"path,omitempty"` // of a program or file, or of a request without its query
	PID       uint32   `json:"pid,omitempty"`
	PPID      uint32   `json:"ppid,omitempty"`
	UID       *uint32  `json:"uid,omitempty"`
	Truncated bool     `json:"truncated,omitempty"`
	Dir       string   `json:"dir,omitempty"`    // the working directory
	Signal    string   `json:"signal,omitempty"` // what ended a process, such as "SIGKILL"

	// Files, sockets and system calls. They have PID, PPID and UID too.
	Op      Op                `json:"op,omitempty"`
	Target  string            `json:"target,omitempty"`
	Mode    string            `json:"mode,omitempty"`    // in octal, such as "0755"
	Syscall string            `json:"syscall,omitempty"` // its name; Verdict is Deny if seccomp refused it
	Args    []int64           `json:"args,omitempty"`    // those of its arguments that are numbers
	Result  string            `json:"result,omitempty"`  // OK, or an error such as "EACCES"
	Calls   map[string]uint64 `json:"calls,omitempty"`
	// FromCaller marks a name or address that was read from the caller's memory, where
	// another thread could have changed it, and not from the kernel's own objects.
	FromCaller bool `json:"from_caller,omitempty"`

	// Connections and requests.
	Host       string `json:"host,omitempty"`
	Port       uint16 `json:"port,omitempty"`
	Verdict    string `json:"verdict,omitempty"`
	Method     string `json:"method,omitempty"`
	Status     int    `json:"status,omitempty"`
	Credential string `json:"credential,omitempty"` // a name, never a value
	// Package is the release that a request downloaded.
	Package summary.Package `json:"package,omitzero"`

	// Lookups, the ends of connections, and samples.
	Query    string         `json:"query,omitempty"` // a DNS type, such as "A"
	Sent     int64          `json:"sent_bytes,omitempty"`
	Received int64          `json:"received_bytes,omitempty"`
	Duration time.Duration  `json:"duration_ns,omitempty"`
	Usage    *summary.Usage `json:"usage,omitempty"`

	// Credentials.
	ModelUse summary.ModelUsage `json:"model_use,omitzero"`
	// FallbackFor is the credential in whose place Credential was used.
	FallbackFor string `json:"fallback_for,omitempty"`
	Approval    string `json:"approval,omitempty"` // the ID of a request that needed one
	Approver    string `json:"approver,omitempty"`
	Accessor    string `json:"accessor,omitempty"` // of a Vault token

	// Brokered sessions.
	User     string `json:"user,omitempty"` // whom the upstream takes the workload for
	Database string `json:"database,omitempty"`
	// Backend is the ID of the database's process, which tells one session from another.
	Backend uint32 `json:"backend_pid,omitempty"`
	// Statement has a ? in place of each value.
	Statement string `json:"statement,omitempty"`
	// RemoteCommand is what an SSH server was asked to run.
	RemoteCommand string `json:"remote_command,omitempty"`

	// Life cycle.
	// Order is the kind of an order. By is who gave it, or who paused or woke the sandbox, as far as that is known.
	Order    string  `json:"order,omitempty"`
	By       string  `json:"by,omitempty"`
	Limit    string  `json:"limit,omitempty"`
	Count    uint64  `json:"count,omitempty"`
	Of       Type    `json:"of,omitempty"` // the type of the events that were repeated or lost, if it is known
	Outcome  Outcome `json:"outcome,omitempty"`
	ExitCode *int    `json:"exit_code,omitempty"`

	// Fault marks a request that failed because Paddock did, as when it cannot read a secret.
	Fault bool `json:"fault,omitempty"`
	// Code is set in every denial, and says for programs what Reason says for people.
	Code   plan.DenialCode `json:"code,omitempty"`
	Reason string          `json:"reason,omitempty"`
	Prev   string          `json:"prev"`
}

// Endpoint returns the host and port of an event.
func (e Event) Endpoint() string { return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port))) }

// UsesCredential reports whether the event is a request or a login that a credential was for.
func (e Event) UsesCredential() bool {
	return (e.Type == TypeHTTP || e.Type == TypeLogin) && e.Credential != ""
}

// IsAlarming reports whether a reviewer should not miss the event.
func (e Event) IsAlarming() bool {
	return e.Verdict == Deny || e.Type == TypeLimit || e.Type == TypeLost || e.Type == TypeTripwire
}
