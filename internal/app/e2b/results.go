package e2b

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The routes in this file are Paddock's own, and hand back what a sandbox did.

// maxVerifierOutput is how much of the end of a verifier's output an answer holds.
const maxVerifierOutput = 64 << 10

// patch answers with the workspace's changes: so far, or as the record has them.
func (s *Server) patch(c *call) error {
	box, err := s.find(c.Context(), c.key, c.PathValue("id"))
	if err == nil {
		err = s.livePatch(c, box)
	}
	if isGone(err) {
		return s.recordFile(c, record.PatchFile)
	}
	return err
}

func (s *Server) livePatch(c *call, box *sandbox) error {
	return c.download(func(w io.Writer) error {
		changes, err := box.Diff(c.Context(), w)
		if err == nil && changes.Error != "" {
			return errorf(http.StatusConflict, "no patch can be made: %s", changes.Error)
		}
		return err
	})
}

// download answers with what write writes, which a browser must not take for a page.
// If that fails midway the connection is broken, so that a part is not taken for the whole.
func (c *call) download(write func(io.Writer) error) error {
	c.w.Header().Set("Content-Type", "application/octet-stream")
	c.w.Header().Set("X-Content-Type-Options", "nosniff")
	w := &trackingWriter{Writer: c.w}
	err := write(w)
	if err != nil && w.wrote {
		panic(http.ErrAbortHandler)
	}
	return err
}

type trackingWriter struct {
	io.Writer
	wrote bool
}

func (w *trackingWriter) Write(p []byte) (int, error) {
	w.wrote = true
	return w.Writer.Write(p)
}

// verify runs the template's verifier, or the request's, on the changes so far.
func (s *Server) verify(c *call, box *sandbox) error {
	var req struct {
		Command   string            `json:"command"`
		Args      []string          `json:"args"`
		Files     map[string]string `json:"files"`
		Timeout   string            `json:"timeout"`
		MayChange []string          `json:"may_change"`
		Protect   []string          `json:"protect"`
		Grader    string            `json:"grader"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	var verifier *plan.VerifierSpec
	if req.Command != "" {
		verifier = &plan.VerifierSpec{
			Command: req.Command, Args: req.Args, Inline: req.Files, Timeout: req.Timeout,
			MayChange: req.MayChange, Protect: req.Protect, Grader: req.Grader,
		}
	} else if len(req.Args)+len(req.Files)+len(req.Timeout)+len(req.MayChange)+len(req.Protect)+len(req.Grader) > 0 {
		return invalid("the other fields need a command; send none of them to run the template's verifier")
	}
	var output tail
	verdict, err := box.Verify(c.Context(), verifier, &output)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, struct {
		summary.Verdict
		Output string `json:"output"`
	}{verdict, string(output)})
}

// A tail keeps the end of what is written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	*t = append(*t, p...)
	*t = (*t)[max(0, len(*t)-maxVerifierOutput):]
	return len(p), nil
}

func (s *Server) record(c *call) error {
	return s.recordFile(c, cmp.Or(c.PathValue("file"), record.ResultFile))
}

// findRecord returns the record of a call's sandbox, and its result if it has ended. That
// then says whose it was.
func (s *Server) findRecord(c *call) (*client.Record, *record.Result, error) {
	box, _, err := s.Client.Named(c.Context(), c.key.Namespace, c.PathValue("id"))
	if err != nil {
		return nil, nil, err
	}
	if box.Labels[labelPool] == "" {
		return nil, nil, errNotFound
	}
	files, err := box.Record(c.Context())
	if err != nil {
		return nil, nil, errNotFound
	}
	result, err := files.Result()
	if errors.Is(err, fs.ErrNotExist) {
		_, err = s.find(c.Context(), c.key, box.Name)
		return files, nil, err
	}
	if err == nil && result.Labels[labelOwner] != c.key.Name {
		err = errNotFound
	}
	return files, &result, err
}

// recordFile answers with a file of a sandbox's record.
func (s *Server) recordFile(c *call, name string) error {
	files, result, err := s.findRecord(c)
	switch {
	case err != nil:
		return err
	case name == record.AuditFile:
	case result == nil:
		return errorf(http.StatusConflict, "until the sandbox ends, its record has only %s", record.AuditFile)
	case !slices.Contains(record.Parts(), name) && !slices.ContainsFunc(result.Files(), func(f summary.File) bool { return f.Path == name }):
		return errorf(http.StatusNotFound, "the record has no file %.200q", name)
	}
	file, err := files.Open(name, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return c.download(func(w io.Writer) error {
		if name == record.ResultFile {
			c.w.Header().Set("Content-Type", "application/json")
		}
		_, err := io.Copy(w, file)
		return err
	})
}
