// Package volumefiles answers the calls that E2B's SDKs make for the files of a volume. Each
// becomes operations of package interact, in a sandbox that has the volume.
package volumefiles

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxDrain is how much of a refused upload is read, so that its sender hears why.
const maxDrain = 64 << 20

// A request is for one file of a volume.
type request struct {
	*http.Request
	guest interact.Client
	// top is the volume's top directory. Its owner also owns new files, by default.
	top  interact.FileInfo
	file interact.Path
}

// Serve does what r asks of the volume at dir. Kind is the last part of r's path. It streams
// a file's content to w. Any other answer is left to the function that it returns.
func Serve(w http.ResponseWriter, r *http.Request, kind string, guest interact.Client, dir string) (answer func(http.ResponseWriter), err error) {
	req, err := newRequest(r, guest, dir)
	if err != nil {
		return nil, err
	}
	var (
		ctx    = r.Context()
		status = http.StatusOK
		info   interact.FileInfo
	)
	switch r.Method + " " + kind {
	case "GET file":
		return func(http.ResponseWriter) {}, req.download(w)
	case "GET dir":
		entries, err := req.list()
		return func(w http.ResponseWriter) { writeJSON(w, status, entries) }, err
	case "DELETE path":
		return func(w http.ResponseWriter) { w.WriteHeader(http.StatusNoContent) }, req.remove()
	case "GET path":
		info, err = guest.Stat(ctx, req.file)
	case "PATCH path":
		info, err = req.update()
	case "POST dir":
		status = http.StatusCreated
		info, err = req.makeDir()
	case "PUT file":
		status = http.StatusCreated
		info, err = req.upload()
	default:
		err = wire.Unsupported.Errorf("%.20s of a volume's %.40q is not supported", r.Method, kind)
	}
	return func(w http.ResponseWriter) { writeJSON(w, status, req.entryOf(info)) }, err
}

// newRequest acts as root, unless the sandbox's task is confined to another user.
func newRequest(r *http.Request, guest interact.Client, dir string) (request, error) {
	name := r.URL.Query().Get("path")
	if name == "" {
		return request{}, wire.Invalid.Errorf("the query names no path")
	}
	at := interact.Path{Path: dir, User: "0"}
	top, err := guest.Stat(r.Context(), at)
	if errors.Is(err, wire.Permission) {
		at.User = ""
		top, err = guest.Stat(r.Context(), at)
	}
	return request{r, guest, top, interact.Path{Path: path.Join(dir, path.Join("/", name)), User: at.User}}, err
}

// An entry describes a file.
type entry struct {
	Name     string    `json:"name"`
	Type     string    `json:"type"`
	Path     string    `json:"path"`
	Size     int64     `json:"size"`
	Mode     uint32    `json:"mode"`
	UID      uint32    `json:"uid"`
	GID      uint32    `json:"gid"`
	Accessed time.Time `json:"atime"`
	Modified time.Time `json:"mtime"`
	Changed  time.Time `json:"ctime"`
	Target   string    `json:"target,omitempty"`
}

var types = map[fs.FileMode]string{0: "file", fs.ModeDir: "directory", fs.ModeSymlink: "symlink"}

func (r request) entryOf(f interact.FileInfo) entry {
	name := path.Join("/", strings.TrimPrefix(f.Path, r.top.Path))
	return entry{
		Name: path.Base(name), Type: cmp.Or(types[f.Mode.Type()], "unknown"), Path: name, Size: f.Size, Mode: uint32(f.Mode.Perm()),
		UID: f.UID, GID: f.GID, Accessed: f.Accessed, Modified: f.Modified, Changed: f.Changed, Target: f.Target,
	}
}

func (r request) list() ([]entry, error) {
	depth, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("depth"), "1"))
	if err != nil || depth < 1 {
		return nil, wire.Invalid.Errorf("depth takes a positive number")
	}
	files, err := r.guest.List(r.Context(), r.file, depth)
	entries := make([]entry, len(files))
	for i, f := range files {
		entries[i] = r.entryOf(f)
	}
	return entries, err
}

func (r request) download(w http.ResponseWriter) error {
	content, _, err := r.guest.Read(r.Context(), r.file, 0)
	if err != nil {
		return err
	}
	defer content.Close()
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(http.StatusOK)
	if _, err := io.Copy(w, content); err != nil {
		return ErrCutShort
	}
	return nil
}

// ErrCutShort says that a part of a file has been sent. The connection must then be broken, or
// that part would look like all of it.
var ErrCutShort = errors.New("the download was cut short")

func (r request) remove() error {
	if r.file.Path == r.top.Path {
		return wire.Invalid.Errorf("a volume's top directory cannot be removed: delete the volume")
	}
	if _, err := r.guest.Stat(r.Context(), r.file); err != nil {
		return err
	}
	return r.guest.Remove(r.Context(), r.file)
}

func (r request) update() (interact.FileInfo, error) {
	var a interact.Attributes
	if err := json.NewDecoder(io.LimitReader(r.Body, 1<<10)).Decode(&a); err != nil {
		return interact.FileInfo{}, wire.Invalid.Errorf("the body takes an object with uid, gid or mode: %v", err)
	}
	return r.guest.SetAttributes(r.Context(), r.file, a)
}

// creation returns what the query says of a new file.
func (r request) creation() (a interact.Attributes, force bool, err error) {
	query := r.URL.Query()
	a = r.topsOwner()
	for name, field := range map[string]**uint32{"uid": &a.UID, "gid": &a.GID, "mode": &a.Mode} {
		if !query.Has(name) {
			continue
		}
		n, err := strconv.ParseUint(query.Get(name), 10, 31)
		if err != nil {
			return a, false, wire.Invalid.Errorf("%s takes a decimal number", name)
		}
		*field = new(uint32(n))
	}
	return a, strings.EqualFold(query.Get("force"), "true"), nil
}

func (r request) topsOwner() interact.Attributes {
	return interact.Attributes{UID: &r.top.UID, GID: &r.top.GID}
}

// makeParents makes the missing directories above a file, for the owner of the top one.
func (r request) makeParents(ctx context.Context, file interact.Path) error {
	parent := interact.Path{Path: path.Dir(file.Path), User: file.User}
	if _, err := r.guest.Stat(ctx, parent); !errors.Is(err, wire.NotFound) || parent.Path == r.top.Path {
		return err
	}
	if err := r.makeParents(ctx, parent); err != nil {
		return err
	}
	if _, err := r.guest.Mkdir(ctx, parent); err != nil && !errors.Is(err, wire.Exists) {
		return err
	}
	_, err := r.guest.SetAttributes(ctx, parent, r.topsOwner())
	return err
}

// makeDir makes missing parents, and accepts a directory that exists, only if it is forced.
func (r request) makeDir() (info interact.FileInfo, err error) {
	ctx := r.Context()
	a, force, err := r.creation()
	if err != nil {
		return info, err
	}
	if force {
		err = r.makeParents(ctx, r.file)
	} else {
		_, err = r.guest.Stat(ctx, interact.Path{Path: path.Dir(r.file.Path), User: r.file.User})
	}
	if err != nil {
		return info, err
	}
	_, err = r.guest.Mkdir(ctx, r.file)
	if force && errors.Is(err, wire.Exists) {
		return r.guest.Stat(ctx, r.file)
	}
	if err != nil {
		return info, err
	}
	return r.guest.SetAttributes(ctx, r.file, a)
}

// upload replaces a file only if it is forced.
func (r request) upload() (info interact.FileInfo, err error) {
	ctx := r.Context()
	a, force, err := r.creation()
	if err != nil {
		return info, err
	}
	if _, err := r.guest.Stat(ctx, r.file); err == nil && !force {
		return info, wire.Exists.Errorf("the file exists: force the write to replace it")
	}
	if err := r.makeParents(ctx, r.file); err != nil {
		return info, err
	}
	if _, err := r.guest.Write(ctx, r.file, r.Body); err != nil {
		return info, err
	}
	return r.guest.SetAttributes(ctx, r.file, a)
}

// WriteError refuses a request, in the form that its caller can read.
func WriteError(w http.ResponseWriter, r *http.Request, status int, message string) {
	if status != http.StatusUnauthorized {
		_, _ = io.CopyN(io.Discard, r.Body, maxDrain)
	}
	code := strings.ToLower(strings.ReplaceAll(http.StatusText(status), " ", "_"))
	writeJSON(w, status, map[string]string{"code": code, "message": message})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller has gone
}
