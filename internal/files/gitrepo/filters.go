package gitrepo

import (
	"io"
	"path"
	"regexp"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// EncryptedMark starts each blob that git-crypt has made.
const EncryptedMark = "\x00GITCRYPT\x00"

// PointerMark starts each LFS pointer.
const PointerMark = "version https://git-lfs.github.com/spec/v1"

// A Pointer is what git has in place of a file that is in LFS.
type Pointer struct {
	SHA256 string `json:"oid"`
	Size   int64  `json:"size"`
}

var pointerText = lazy.Regexp(`^` + regexp.QuoteMeta(PointerMark) + `\noid sha256:([0-9a-f]{64})\nsize (\d{1,18})\n$`)

// ReadPointer returns the pointer that a file is, if it is one.
func ReadPointer(v patch.Version) (Pointer, bool) {
	const maxSize = 1024
	if v.Mode == patch.Absent || v.Mode == patch.Link || v.Size > maxSize {
		return Pointer{}, false
	}
	text, _ := io.ReadAll(v.Reader()) // a part of one does not match
	match := pointerText().FindSubmatch(text)
	if match == nil {
		return Pointer{}, false
	}
	size, _ := strconv.ParseInt(string(match[2]), 10, 64) // it is digits
	return Pointer{string(match[1]), size}, true
}

// UseContent is [Repo.Use], but in place of a pointer it gives the file, if the repository has that.
func (r *Repo) UseContent(e Entry, f func(patch.Version) error) error {
	return r.Use(e, func(v patch.Version) error {
		p, ok := ReadPointer(v)
		if !ok {
			return f(v)
		}
		file, size, err := r.open(path.Join(r.common, "lfs/objects", p.SHA256[:2], p.SHA256[2:4], p.SHA256))
		if err != nil {
			return f(v)
		}
		defer file.Close()
		return f(patch.Version{Mode: v.Mode, Content: file, Size: size})
	})
}
