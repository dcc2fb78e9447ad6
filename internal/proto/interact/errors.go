package interact

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A Code is a kind of refusal. Test for one with errors.Is.
type Code string

// The codes. An error that has none is a failure of the sandbox or the connection.
const (
	ErrNotFound    Code = "not_found" // no such file, process or watcher
	ErrExists      Code = "exists"
	ErrPermission  Code = "permission"
	ErrInvalid     Code = "invalid"
	ErrUser        Code = "user" // the image has no such user
	ErrLimit       Code = "limit"
	ErrNoSpace     Code = "no_space"
	ErrNoCommand   Code = "no_command"   // what a shell reports as 127
	ErrCannotRun   Code = "cannot_run"   // what a shell reports as 126
	ErrNotListened Code = "not_listened" // nothing listens on the port
)

func (c Code) Error() string { return string(c) }

// Errorf returns an error of this kind.
func (c Code) Errorf(format string, args ...any) error {
	return &refusal{c, fmt.Sprintf(format, args...)}
}

type refusal struct {
	code    Code
	message string
}

func (r *refusal) Error() string { return r.message }
func (r *refusal) Unwrap() error { return r.code }

// Encode returns what a handler should return for err, so that a Client learns its code.
func Encode(err error) error {
	if code := CodeOf(err); code != "" {
		return fmt.Errorf("[%s] %w", string(code), err)
	}
	return err
}

// CodeOf returns the code that describes an error, or else nothing.
func CodeOf(err error) Code {
	if code, ok := errors.AsType[Code](decode(err)); ok {
		return code
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return ErrNotFound
	case errors.Is(err, fs.ErrExist):
		return ErrExists
	case errors.Is(err, fs.ErrPermission), errno == syscall.EROFS:
		return ErrPermission
	}
	switch errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return ErrNoSpace
	case syscall.EMFILE:
		return ErrLimit
	case syscall.EINVAL, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EXDEV,
		syscall.EBUSY, syscall.ETXTBSY, syscall.ENXIO:
		return ErrInvalid
	}
	return ""
}

// decode undoes Encode, and leaves other errors as they are.
func decode(err error) error {
	remote, ok := errors.AsType[wire.RemoteError](err)
	if !ok {
		return err
	}
	text := printable.String(string(remote))
	if rest, ok := strings.CutPrefix(text, "["); ok {
		if code, message, ok := strings.Cut(rest, "] "); ok {
			return &refusal{Code(code), message}
		}
	}
	return wire.RemoteError(text)
}
