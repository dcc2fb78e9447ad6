package envd

import (
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxFiles is how many files one request may upload. The disk limit bounds their size.
	maxFiles = 10_000
	// maxDrain is how much of a refused upload is read. Clients that are cut off while
	// they write report that, and not the reason.
	maxDrain = 64 << 20
)

// uploadedFile describes a file that was uploaded.
type uploadedFile struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata interact.Metadata `json:"metadata,omitempty"`
}

func (h Handler) upload(w http.ResponseWriter, r *http.Request) {
	files, err := h.receive(r)
	if err != nil {
		_, _ = io.CopyN(io.Discard, r.Body, maxDrain)
		fail(w, r, err)
		return
	}
	writeJSON(w, http.StatusOK, files)
}

func (h Handler) receive(r *http.Request) (files []uploadedFile, err error) {
	metadata, err := metadataOf(r.Header)
	if err != nil {
		return nil, err
	}
	var body io.Reader = r.Body
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		body, err = gzip.NewReader(body)
		if err != nil {
			return nil, badUpload(err)
		}
	default:
		return nil, wire.Invalid.Errorf("the content encoding %.40q is not supported: use gzip or none", encoding)
	}

	switch kind, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind {
	case "multipart/form-data":
		return h.writeParts(r.Context(), fileOf(r), metadata, multipart.NewReader(body, params["boundary"]))
	case "application/octet-stream":
		file, err := h.write(r.Context(), fileOf(r), metadata, body)
		return []uploadedFile{file}, err
	default:
		return nil, wire.Invalid.Errorf("the content type %.40q is not supported: use multipart/form-data or application/octet-stream", kind)
	}
}

// metadataOf returns what an upload's headers say of each of its files.
func metadataOf(header http.Header) (interact.Metadata, error) {
	metadata := interact.Metadata{}
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), "x-metadata-")
		if !ok {
			continue
		}
		if strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, wire.Invalid.Errorf("the metadata %.100q is not printable ASCII", key)
		}
		metadata[key] = values[0]
	}
	return metadata, metadata.Check()
}

// writeParts writes each part under its own name, or the only one at the query's path.
func (h Handler) writeParts(ctx context.Context, query interact.Path, metadata interact.Metadata, parts *multipart.Reader) ([]uploadedFile, error) {
	var files []uploadedFile
	for {
		part, err := parts.NextRawPart()
		switch {
		case err == io.EOF && len(files) > 0: //nolint:errorlint // a form that is cut short gives a wrapped one
			return files, nil
		case err != nil:
			return nil, badUpload(err)
		case part.FormName() != "file":
			return nil, wire.Invalid.Errorf("the form's field %.40q is not supported: each must be named file", part.FormName())
		case query.Path != "" && len(files) > 0:
			return nil, wire.Invalid.Errorf("the query names one path, but the form has more files: only the first was written")
		case len(files) == maxFiles:
			return nil, wire.Invalid.Errorf("the form has more than %d files: only so many were written", maxFiles)
		}
		// FileName would leave out the directory.
		_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		file, err := h.write(ctx, interact.Path{Path: cmp.Or(query.Path, params["filename"]), User: query.User}, metadata, part)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
}

// write replaces a file's content and its metadata.
func (h Handler) write(ctx context.Context, to interact.Path, metadata interact.Metadata, content io.Reader) (uploadedFile, error) {
	if to.Path == "" {
		return uploadedFile{}, wire.Invalid.Errorf("the upload names no path")
	}
	to = h.withDefaults(to)
	info, err := h.Guest.Write(ctx, to, uploadReader{content})
	if err == nil && len(metadata)+len(info.Metadata) > 0 {
		info, err = h.Guest.SetAttributes(ctx, to, interact.Attributes{Metadata: metadata})
	}
	return uploadedFile{Name: path.Base(info.Path), Path: info.Path, Type: "file", Metadata: info.Metadata}, err
}

// An uploadReader reports a failure to read an upload as the caller's mistake.
type uploadReader struct{ from io.Reader }

func (u uploadReader) Read(p []byte) (int, error) {
	n, err := u.from.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = badUpload(err)
	}
	return n, err
}

func badUpload(err error) error { return wire.Invalid.Errorf("read the upload: %v", err) }
