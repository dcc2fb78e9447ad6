package interact

import (
	"errors"
	"io/fs"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// WithCode gives an error of the operating system the code that describes it, if one does.
func WithCode(err error) error {
	if wire.CodeOf(err) != "" {
		return err
	}
	return systemCode(err).Wrap(err)
}

func systemCode(err error) wire.Code {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return wire.NotFound
	case errors.Is(err, fs.ErrExist):
		return wire.Exists
	case errors.Is(err, fs.ErrPermission), errno == syscall.EROFS:
		return wire.Permission
	}
	switch errno {
	case syscall.ENOSPC, syscall.EDQUOT:
		return wire.NoSpace
	case syscall.EMFILE:
		return wire.Limit
	case syscall.EINVAL, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG, syscall.EXDEV,
		syscall.EBUSY, syscall.ETXTBSY, syscall.ENXIO:
		return wire.Invalid
	}
	return ""
}
