package envd

import (
	"io"
	"mime"
	"net/http"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

const filesPath = "/files"

// fileOf returns the file that a request's query names, and its user.
func fileOf(r *http.Request) interact.Path {
	query := r.URL.Query()
	return interact.Path{Path: query.Get("path"), User: query.Get("username")}
}

func (h Handler) download(w http.ResponseWriter, r *http.Request) {
	file := fileOf(r)
	if file.Path == "" {
		WriteError(w, r, http.StatusBadRequest, "the query names no path")
		return
	}
	content, info, err := h.Guest.Read(r.Context(), h.withDefaults(file), 0)
	if err != nil {
		fail(w, r, err)
		return
	}
	defer content.Close()

	// A signed URL is opened in browsers, which must not run what the workload wrote.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(file.Path)}))
	w.Header().Set("Cache-Control", "no-store")
	if ranges := r.Header.Get("Range"); ranges != "" && !strings.Contains(ranges, ",") {
		_ = content.Close()
		part := &seeker{size: info.Size, open: func(offset int64) (io.ReadCloser, interact.FileInfo, error) {
			return h.Guest.Read(r.Context(), file, offset)
		}}
		defer part.close()
		http.ServeContent(w, r, "", info.Modified, part)
		return
	}
	// No length is promised: a log grows, and the files of /proc claim to be empty.
	n, err := io.Copy(w, content)
	if err != nil && n == 0 {
		fail(w, r, err)
	} else if err != nil {
		panic(http.ErrAbortHandler) // or half a file would look like all of it
	}
}

// A seeker opens a file where it is first read.
type seeker struct {
	open         func(offset int64) (io.ReadCloser, interact.FileInfo, error)
	size, offset int64
	content      io.ReadCloser
}

func (s *seeker) Seek(offset int64, whence int) (int64, error) {
	s.close()
	s.offset = offset + [...]int64{io.SeekStart: 0, io.SeekCurrent: s.offset, io.SeekEnd: s.size}[whence]
	return s.offset, nil
}

func (s *seeker) Read(p []byte) (n int, err error) {
	if s.content == nil {
		s.content, _, err = s.open(s.offset)
		if err != nil {
			return 0, err
		}
	}
	n, err = s.content.Read(p)
	s.offset += int64(n)
	return n, err
}

func (s *seeker) close() {
	if s.content != nil {
		_ = s.content.Close()
		s.content = nil
	}
}
