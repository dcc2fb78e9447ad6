package guest

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func (h *interactServer) setAttributes(ctx context.Context, req interact.AttributesRequest) (interact.FileInfo, error) {
	return h.describeAfter(ctx, req.Path, func(_ *actingUser, path string) (string, error) {
		if req.Metadata != nil {
			if err := replaceMetadata(path, req.Metadata); err != nil {
				return "", fmt.Errorf("set the metadata of %s: %w", path, err)
			}
		}
		if req.Owner != "" {
			owner, err := lookUpAccount(req.Owner)
			if err != nil {
				return "", wire.UnknownUser.Wrap(err)
			}
			req.UID, req.GID = new(uint32(owner.UID)), new(uint32(owner.GID))
		}
		if req.UID != nil || req.GID != nil { // before the mode, from which it takes the set-ID bits
			if err := os.Chown(path, idOrUnchanged(req.UID), idOrUnchanged(req.GID)); err != nil {
				return "", err
			}
		}
		if req.Mode != nil {
			if err := unix.Chmod(path, *req.Mode); err != nil {
				return "", &fs.PathError{Op: "chmod", Path: path, Err: err}
			}
		}
		return path, nil
	})
}

func idOrUnchanged(id *uint32) int {
	if id == nil {
		return -1
	}
	return int(*id)
}

// metadataKeys returns none for a file whose attributes cannot be listed.
func metadataKeys(path string) (keys []string) {
	size, err := unix.Listxattr(path, nil)
	if err != nil || size == 0 {
		return nil
	}
	list := make([]byte, size)
	size, err = unix.Listxattr(path, list)
	if err != nil {
		return nil
	}
	for name := range strings.SplitSeq(string(list[:size]), "\x00") {
		if key, ok := strings.CutPrefix(name, interact.MetadataPrefix); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

// readMetadata leaves out what the user may not read, and what the workload has set past the limit.
func readMetadata(path string) interact.Metadata {
	metadata := interact.Metadata{}
	for _, key := range metadataKeys(path) {
		value := make([]byte, interact.MaxMetadata)
		size, err := unix.Getxattr(path, interact.MetadataPrefix+key, value)
		if err != nil {
			continue
		}
		metadata[key] = string(value[:size])
		if metadata.Size() > interact.MaxMetadata {
			delete(metadata, key)
		}
	}
	return metadata
}

func replaceMetadata(path string, metadata interact.Metadata) error {
	for _, key := range metadataKeys(path) {
		if err := unix.Removexattr(path, interact.MetadataPrefix+key); err != nil {
			return err
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, interact.MetadataPrefix+key, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}
