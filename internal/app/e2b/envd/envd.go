// Package envd answers the calls that E2B's SDKs make to the daemon in a sandbox: its
// commands, terminals and files. No such daemon runs in Paddock's sandboxes. Each call
// becomes an operation of package interact, so nothing is kept here between requests.
package envd

import (
	"cmp"
	"net/http"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

const (
	// Port is the port of a sandbox to which the SDKs address these calls.
	Port = 49983
	// Version is the release of envd whose features the SDKs may use.
	Version = "0.6.4"
)

// A Handler serves one sandbox, to anybody: authenticate requests first. It bounds
// what it holds in memory, but uploads and streams last as long as their callers like.
type Handler struct {
	Guest interact.Client
	// Env is given to every command, unless that sets the same names.
	Env map[string]string
	// User and Dir, unless they are empty, are the defaults in place of the task's own.
	User, Dir string
	// Unchecked gives a request for files that names no user the rights of root, as envd does.
	Unchecked bool
}

// withDefaults gives a file the handler's user if it names none, and resolves it against Dir.
func (h Handler) withDefaults(file interact.Path) interact.Path {
	file.User, file.Unchecked = cmp.Or(file.User, h.User), h.Unchecked && file.User == ""
	if h.Dir != "" && !path.IsAbs(file.Path) && file.Path != "~" && !strings.HasPrefix(file.Path, "~/") {
		file.Path = path.Join(h.Dir, file.Path)
	}
	return file
}

// A call is what the handler of a procedure knows besides its message.
type call struct {
	Handler
	header http.Header
	user   string
}

var procedures = map[string]func(c call, procedure string) http.Handler{
	"/process.Process/Start":       streaming(call.start),
	"/process.Process/Connect":     streaming(call.connect),
	"/process.Process/List":        unary(call.list),
	"/process.Process/Update":      unary(call.update),
	"/process.Process/SendInput":   unary(call.sendInput),
	"/process.Process/StreamInput": receiving(call.streamInput),
	"/process.Process/SendSignal":  unary(call.sendSignal),
	"/process.Process/CloseStdin":  unary(call.closeStdin),

	"/filesystem.Filesystem/Stat":             unary(call.stat),
	"/filesystem.Filesystem/MakeDir":          unary(call.makeDir),
	"/filesystem.Filesystem/Move":             unary(call.move),
	"/filesystem.Filesystem/ListDir":          unary(call.listDir),
	"/filesystem.Filesystem/Remove":           unary(call.remove),
	"/filesystem.Filesystem/WatchDir":         streaming(call.watchDir),
	"/filesystem.Filesystem/CreateWatcher":    unary(call.createWatcher),
	"/filesystem.Filesystem/GetWatcherEvents": unary(call.getWatcherEvents),
	"/filesystem.Filesystem/RemoveWatcher":    unary(call.removeWatcher),
}

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	route := r.URL.Path
	if handler, ok := procedures[route]; ok {
		handler(call{h, r.Header, userOf(r)}, route).ServeHTTP(w, r)
		return
	}
	switch r.Method + " " + route {
	case "GET " + filesPath:
		h.download(w, r)
	case "POST " + filesPath:
		h.upload(w, r)
	default:
		WriteError(w, r, http.StatusNotImplemented, "Paddock does not support "+r.Method+" "+r.URL.EscapedPath()+" of envd")
	}
}

// userOf returns the user that the SDKs send as Basic credentials with no password. A
// user with a group has a colon of its own.
func userOf(r *http.Request) string {
	user, rest, _ := r.BasicAuth()
	if group, ok := strings.CutSuffix(rest, ":"); ok {
		return user + ":" + group
	}
	return user
}

func (c call) path(name string) interact.Path {
	return c.withDefaults(interact.Path{Path: name, User: c.user})
}
