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
)

// A File is one that Extract wrote.
type File struct {
	Name   string
	Size   int64
	SHA256 string
}

// Extract stores what a hostile guest made of [Selection.Gather] in an empty tree, as
// private regular files. It stops at the first entry that is anything else or breaks the
// selection, and returns the files that it has completed even then.
func (s Selection) Extract(r io.Reader, into Tree) (files []File, err error) {
	dirs, maxDirs := Set{}, 4*s.Files+maxDepth // each takes room that no size counts
	for archive := tar.NewReader(r); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files, nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return files, err
		}
		if header.Typeflag != tar.TypeReg {
			return files, fmt.Errorf("%.200q is not a regular file", header.Name)
		}
		if refusal := s.take(header.Name, header.Size); refusal != "" {
			return files, fmt.Errorf("%.200q %s", header.Name, refusal)
		}
		file := File{Name: strings.TrimPrefix(header.Name, "/"), Size: header.Size}
		if dirs.Add(path.Dir(file.Name)); len(dirs) > maxDirs {
			return files, fmt.Errorf("the files are in more than %d directories", maxDirs)
		}
		if file.SHA256, err = into.create(file.Name, archive); err != nil {
			return files, err
		}
		files = append(files, file)
	}
}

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
	if err = errors.Join(err, file.Close()); err != nil {
		_ = t.Remove(name)
	}
	return hex.EncodeToString(hash.Sum(nil)), err
}
