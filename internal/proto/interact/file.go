package interact

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// MaxEntries is the most files in a listing.
	MaxEntries = 50_000
	// MaxWatchers is the most watchers that a sandbox has at once.
	MaxWatchers = 16
	// MetadataPrefix begins the names of the extended attributes that are a file's metadata.
	MetadataPrefix = "user.e2b."
	// MaxMetadata bounds the names and values of those attributes together.
	MaxMetadata = 4096

	maxListing     = 32 << 20 // bytes of names
	maxPath        = 4095     // as in Linux
	maxMetadataKey = 255 - len(MetadataPrefix)
)

// A Path names a file, and who asks for it.
type Path struct {
	// Path may start with ~ for the user's home. A relative one starts at the task's
	// working directory, or at the user's home if that is the root directory.
	Path string `json:"path"`
	// User is understood as a task's user is, and is the task's if empty. A task that
	// does not run as root has no other.
	User string `json:"user,omitempty"`
	// Unchecked passes over files' permissions, as root does, while what is made still belongs
	// to User. It has no effect in a task that does not run as root.
	Unchecked bool `json:"unchecked,omitempty"`
}

// check refuses a path that no file has.
func (p Path) check() error {
	if max(len(p.Path), len(p.User)) > maxPath {
		return wire.Invalid.Errorf("a path or user is longer than the limit of %d bytes", maxPath)
	}
	return nil
}

// FileInfo describes a file.
type FileInfo struct {
	// Path is absolute.
	Path string `json:"path"`
	// Mode is a symbolic link's own, and TargetMode that of what it leads to, if anything.
	Mode       fs.FileMode  `json:"mode"`
	Target     string       `json:"target,omitempty"`
	TargetMode *fs.FileMode `json:"target_mode,omitempty"`
	Size       int64        `json:"size"`
	Modified   time.Time    `json:"modified"`
	// Owner and Group are numbers if the image has no names for them.
	Owner string `json:"owner"`
	Group string `json:"group"`

	// An agent of the first release gives none of these.
	UID      uint32    `json:"uid,omitempty"`
	GID      uint32    `json:"gid,omitempty"`
	Accessed time.Time `json:"accessed,omitzero"`
	Changed  time.Time `json:"changed,omitzero"`
	Metadata Metadata  `json:"metadata,omitempty"`
}

// TextSize is the length of the parts of a description that have no fixed one.
func (f FileInfo) TextSize() int {
	return len(f.Path) + len(f.Target) + len(f.Owner) + len(f.Group) + f.Metadata.Size()
}

// Metadata are the extended attributes of a file that begin with [MetadataPrefix], without that.
type Metadata map[string]string

// Size is what counts towards [MaxMetadata].
func (m Metadata) Size() (size int) {
	for key, value := range m {
		size += len(MetadataPrefix) + len(key) + len(value)
	}
	return size
}

// Check refuses metadata that no file can have.
func (m Metadata) Check() error {
	for key := range m {
		if key == "" || len(key) > maxMetadataKey {
			return wire.Invalid.Errorf("a key of a file's metadata takes 1 to %d bytes", maxMetadataKey)
		}
	}
	if m.Size() > MaxMetadata {
		return wire.Invalid.Errorf("the file's metadata takes %d bytes, more than the limit of %d", m.Size(), MaxMetadata)
	}
	return nil
}

// Attributes are changes to a file. What is nil stays as it is.
type Attributes struct {
	UID *uint32 `json:"uid,omitempty"`
	GID *uint32 `json:"gid,omitempty"`
	// Owner names a user, as [Path.User] does, whose IDs replace those two.
	Owner string `json:"owner,omitempty"`
	// Mode is as chmod(2) takes it.
	Mode *uint32 `json:"mode,omitempty"`
	// Metadata replaces all that the file has.
	Metadata Metadata `json:"metadata,omitzero"`
}

// An AttributesRequest changes a file's attributes.
type AttributesRequest struct {
	Path
	Attributes
}

func (r AttributesRequest) check() error {
	return errors.Join(r.Path.check(), Path{User: r.Owner}.check(), r.Metadata.Check())
}

// IsDir reports whether the file is a directory, or a link to one.
func (f FileInfo) IsDir() bool { return f.Mode.IsDir() || f.TargetMode != nil && f.TargetMode.IsDir() }

// A MoveRequest renames a file.
type MoveRequest struct {
	Path
	To string `json:"to"`
}

// check refuses a move without two paths.
func (m MoveRequest) check() error {
	if m.Path.Path == "" || m.To == "" {
		return wire.Invalid.Errorf("a move needs two paths")
	}
	if err := m.Path.check(); err != nil {
		return err
	}
	return Path{Path: m.To}.check()
}

// A ListRequest lists a directory, and those in it down to a depth of at least 1.
type ListRequest struct {
	Path
	Depth int `json:"depth,omitempty"`
}

// A ReadRequest reads a file from an offset.
type ReadRequest struct {
	Path
	Offset int64 `json:"offset,omitempty"`
}

// Stat describes a file, or a symbolic link.
func (c Client) Stat(ctx context.Context, p Path) (FileInfo, error) { return call(ctx, c, Stat, p) }

// Mkdir makes a directory and its parents. It gives wire.Exists if the directory does.
func (c Client) Mkdir(ctx context.Context, p Path) (FileInfo, error) { return call(ctx, c, Mkdir, p) }

// Move renames a file, and makes the parents of its new name.
func (c Client) Move(ctx context.Context, p Path, to string) (FileInfo, error) {
	return call(ctx, c, Move, MoveRequest{p, to})
}

// SetAttributes changes a file's owner, mode or metadata.
func (c Client) SetAttributes(ctx context.Context, p Path, a Attributes) (FileInfo, error) {
	return call(ctx, c, SetAttributes, AttributesRequest{p, a})
}

// Remove removes a file, or a directory with all that is in it, if it exists.
func (c Client) Remove(ctx context.Context, p Path) error {
	_, err := call(ctx, c, Remove, p)
	return err
}

// List lists a directory in order, down to a depth. It follows no link but p itself.
func (c Client) List(ctx context.Context, p Path, depth int) ([]FileInfo, error) {
	_, s, err := open(ctx, c, List, ListRequest{p, depth})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	var all []FileInfo
	for size := 0; size <= maxListing && len(all) <= MaxEntries; {
		var some []FileInfo
		if err := s.receive(&some); err != nil {
			return nil, err
		} else if len(some) == 0 {
			return all, nil
		}
		for _, f := range some {
			size += f.TextSize()
		}
		all = append(all, some...)
	}
	return nil, wire.Limit.Errorf("the listing has more than %d files or %d MiB of names: ask for less depth", MaxEntries, maxListing>>20)
}

// Read opens a regular file at an offset. Nothing bounds the content, not even the size given.
func (c Client) Read(ctx context.Context, p Path, offset int64) (io.ReadCloser, FileInfo, error) {
	info, s, err := open(ctx, c, Read, ReadRequest{p, offset})
	if err != nil {
		return nil, info, err
	}
	return s, info, nil
}

// Pack returns a tar archive of a file or a directory, whose names start with p's last
// element, or with "." for the root. Links stay links, and special files are left out.
func (c Client) Pack(ctx context.Context, p Path) (io.ReadCloser, FileInfo, error) {
	info, s, err := open(ctx, c, Pack, p)
	if err != nil {
		return nil, info, err
	}
	return s, info, nil
}

// Write creates or overwrites a regular file, and makes its parents.
func (c Client) Write(ctx context.Context, p Path, content io.Reader) (FileInfo, error) {
	return upload(ctx, c, Write, p, content)
}

// Unpack extracts a tar archive into a directory, which it makes. All that it creates
// is in the directory and belongs to the user.
func (c Client) Unpack(ctx context.Context, dir Path, archive io.Reader) (FileInfo, error) {
	return upload(ctx, c, Unpack, dir, archive)
}

func upload[Request any](ctx context.Context, c Client, op wire.Op[Request, wire.None], p Request, content io.Reader) (FileInfo, error) {
	_, s, err := open(ctx, c, op, p)
	if err != nil {
		return FileInfo{}, err
	}
	defer s.Close()

	// The guest may give up at any time, and then reads no more.
	var info FileInfo
	answer := make(chan error, 1)
	go func() {
		answer <- s.receive(&info)
		_ = s.Close()
	}()
	frames := s.Writer(wire.Stdin)
	_, err = io.Copy(frames, content)
	if err == nil {
		err = frames.Close()
	}
	if err != nil && len(answer) == 0 {
		return FileInfo{}, s.cause(err)
	}
	err = <-answer
	return info, err
}
