package record

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// Summary says what happened, in one line that is safe for a terminal.
func (e Event) Summary() string {
	endpoint := e.Endpoint()
	var text string
	switch e.Type {
	case TypeExec, TypeSession:
		text = e.Command()
		if e.Truncated {
			text += " ..."
		}
		if e.UID != nil {
			text += fmt.Sprintf("  (pid %d, uid %d)", e.PID, *e.UID)
		}
	case TypeExit, TypeFile, TypeSocket, TypeSyscall:
		text = e.describeCall(endpoint)
		if e.PID != 0 { // zero for an operation from outside the sandbox
			text += fmt.Sprintf("  (pid %d)", e.PID)
		}
	case TypeCounts:
		var total uint64
		for _, count := range e.Calls {
			total += count
		}
		text = fmt.Sprintf("%d system calls of %d kinds", total, len(e.Calls))
	case TypeNet:
		text = e.Verdict + " " + endpoint
	case TypeHTTP:
		text = fmt.Sprintf("%s %s%s -> %d", e.Method, endpoint, e.Path, e.Status)
		if e.Credential != "" {
			text += ", with credential " + e.Credential
		}
		if e.FallbackFor != "" {
			text += " as the fallback for " + e.FallbackFor
		}
		if e.Package.Name != "" {
			text += ", package " + e.Package.String()
		}
		if u := e.ModelUse; u.Tokens() > 0 {
			text += fmt.Sprintf(", %d tokens in and %d out, %d tool calls", u.InputTokens, u.OutputTokens, u.ToolCalls)
			if u.Model != "" {
				text += ", by " + u.Model
			}
			if u.Estimated {
				text += " (estimated)"
			}
		}
	case TypeDNS:
		text = e.Query + " " + e.Host
	case TypeClose:
		text = fmt.Sprintf("%s, sent %s and received %s in %s", endpoint, FormatBytes(e.Sent), FormatBytes(e.Received), FormatDuration(e.Duration))
	case TypeUsage:
		if u := e.Usage; u != nil {
			text = fmt.Sprintf("CPU %s, memory %s, output %s", FormatDuration(u.CPU), FormatBytes(u.Memory), FormatBytes(u.Output))
		}
	case TypeApproval:
		text = fmt.Sprintf("%s for %s %s%s", e.Approval, e.Method, endpoint, e.Path)
	case TypeHostRequest:
		text = e.Approval + " for " + endpoint
	case TypeCredential:
		text = e.Accessor + e.Credential // it has one of them
	case TypeCommand:
		text = fmt.Sprintf("%s@%s %s", e.User, endpoint, e.RemoteCommand)
		if e.ExitCode != nil {
			text += fmt.Sprintf(" -> status %d", *e.ExitCode)
		}
	case TypeStatement:
		text = endpoint + "/" + e.Database + " " + e.Statement
		if e.Statement == "" {
			text += "failed with SQLSTATE " + e.Result
		}
		if e.Truncated {
			text += " ..."
		}
		text += fmt.Sprintf("  (backend %d)", e.Backend)
	case TypeLogin:
		text = endpoint
		if e.Database != "" {
			text += "/" + e.Database
		}
		if e.User != "" {
			text += " as " + e.User
		}
		text += ", with credential " + e.Credential
	case TypeMasked:
		text = endpoint
	case TypeLimit:
		text = e.Limit
	case TypeRepeat:
		if e.Host == "" {
			endpoint = ""
		}
		text = words(strconv.FormatUint(e.Count, 10), string(e.Of), "events like earlier ones", e.Verdict, endpoint)
	case TypeLost:
		count := "an unknown number of"
		if e.Count > 0 {
			count = strconv.FormatUint(e.Count, 10)
		}
		text = words(count, string(e.Of), "events")
	case TypeEnd:
		text = string(e.Outcome)
		if e.ExitCode != nil {
			text += fmt.Sprintf(", status %d", *e.ExitCode)
		}
	}
	if text != "" && e.Reason != "" {
		text += ": "
	}
	if e.Untrusted {
		text = "[untrusted] " + text
	}
	text += e.Reason
	if e.By != "" {
		text += ", by " + e.By
	}
	return printable.String(text)
}

// Command returns the arguments of an exec or a session. A program can be given any
// name, so its file is added if they do not show it.
func (e Event) Command() string {
	command := printable.Command(e.Argv)
	names := func(arg string) bool { return arg == e.Path || arg == path.Base(e.Path) }
	switch {
	case e.Path == "" || e.Path == "/proc/self/exe": // the latter has been shown already
	case len(e.Argv) > 0 && names(strings.TrimPrefix(e.Argv[0], "-")): // as a login shell has
	case slices.Contains(e.Argv[:min(3, len(e.Argv))], e.Path): // a script, after its interpreter
	default:
		command += "  [file " + printable.String(cmp.Or(e.Target, e.Path)) + "]"
	}
	return command
}

// describeCall describes an exit or a system call.
func (e Event) describeCall(endpoint string) string {
	if e.ExitCode != nil {
		return fmt.Sprintf("status %d", *e.ExitCode)
	}
	var args, result string
	if e.Host == "" {
		endpoint = ""
	}
	if len(e.Args) > 0 {
		args = fmt.Sprint(e.Args)
	}
	if e.Result != "" && e.Result != OK {
		result = "-> " + e.Result
	}
	return words(e.Signal, e.Verdict, e.Syscall, string(e.Op), endpoint, e.Path, e.Target, e.Mode, args, result)
}

// words joins those that are not empty.
func words(all ...string) string {
	return strings.Join(slices.DeleteFunc(all, func(word string) bool { return word == "" }), " ")
}

// FormatBytes rounds a measured size for people.
func FormatBytes[N int64 | uint64 | float64](n N) string {
	size, unit := float64(n), 0
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for ; size >= 1024 && unit < len(units)-1; unit++ {
		size /= 1024
	}
	if size < 100 {
		return fmt.Sprintf("%.3g %s", size, units[unit])
	}
	return fmt.Sprintf("%.0f %s", size, units[unit])
}

// FormatDuration rounds a measured time for people.
func FormatDuration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		return d.Round(time.Second).String()
	case d >= time.Second:
		return d.Round(10 * time.Millisecond).String()
	}
	return d.Round(time.Millisecond).String()
}
