package workspace

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// A File is one that Extract wrote.
type File struct {
	Name   string
	Size   int64
	SHA256 string
}

// Extract stores the archive of [Selection.Gather], which may be hostile, in an empty tree, as
// private regular files. It stops at the first entry that is anything else or breaks the
// selection, and returns the files that it has completed even then.
func (s Selection) Extract(r io.Reader, into Tree) (files []File, err error) {
	dirs, maxDirs := Set{}, 4*s.Files+maxDepth // directories take room that no size counts
	err = tarfile.Each(r, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
		if header.Typeflag != tar.TypeReg {
			return fmt.Errorf("%.200q is not a regular file", header.Name)
		}
		refusal := s.reserve(header.Name, header.Size)
		if refusal != "" {
			return fmt.Errorf("%.200q %s", header.Name, refusal)
		}
		name := strings.TrimPrefix(header.Name, "/")
		dirs.Add(path.Dir(name))
		if len(dirs) > maxDirs {
			return fmt.Errorf("the files are in more than %d directories", maxDirs)
		}
		sum, err := into.create(name, content)
		if err != nil {
			return err
		}
		files = append(files, File{Name: name, Size: header.Size, SHA256: sum})
		return nil
	})
	return files, err
}

// create writes a private file that must not exist yet, and returns its SHA-256.
func (t Tree) create(name string, content io.Reader) (sum string, err error) {
	if err := t.MkdirAll(path.Dir(name), 0o700); err != nil {
		return "", err
	}
	file, err := t.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("two files would be stored as %.200q", name)
	} else if err != nil {
		return "", err
	}
	hash := sha256.New()
	_, err = io.Copy(io.MultiWriter(file, hash), content)
	err = errors.Join(err, file.Close())
	if err != nil {
		_ = t.Remove(name)
	}
	return hex.EncodeToString(hash.Sum(nil)), err
}
