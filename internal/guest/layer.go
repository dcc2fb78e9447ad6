package guest

import (
	"bufio"
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/overlay"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// sendLayer serves agent.Layer.
func (a *server) sendLayer(ctx context.Context, req agent.LayerRequest, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	list, err := io.ReadAll(s.Reader(wire.Stdin))
	if err != nil {
		return err
	}
	diff := overlay.Diff{Upper: agent.UpperDir, Merged: agent.RootDir, Replaced: strings.Split(string(list), "\x00")}
	if a.vm != nil {
		if diff.Replaced, err = overlay.Replaced(ctx, diff.Upper); err != nil {
			return err
		}
	}
	ours, err := a.current().findOwnFiles(req.Omit)
	if err != nil {
		return err
	}
	diff.Omit, diff.Contents = ours.has, ours.cleaned

	frames := s.Writer(wire.Stdout)
	buffer := bufio.NewWriterSize(frames, 128<<10)
	if err := diff.WriteLayer(ctx, buffer); err != nil {
		return err
	}
	return errors.Join(buffer.Flush(), frames.Close())
}

// ownFiles is what Paddock has added to one sandbox, and no other should inherit.
type ownFiles struct {
	paths []string
	// cleaned is the bundles of authorities as they are without the sandbox's.
	cleaned map[string][]byte
}

func (o ownFiles) has(file string) bool {
	// As leaveAnchors names them, and as update-ca-certificates then links to them.
	anchor, _ := path.Match("paddock-[0-9]*.[cp][re][tm]", path.Base(file))
	return anchor && (strings.HasPrefix(file, "/etc/") || path.Dir(file) == debianAnchorDir) || slices.Contains(o.paths, file)
}

func (w *workload) findOwnFiles(more []string) (ownFiles, error) {
	w.mu.Lock()
	env := w.env
	w.mu.Unlock()

	ours := ownFiles{cleaned: map[string][]byte{}}
	err := w.inside(func() error {
		ours.paths = existing(slices.Concat(more, slices.Collect(maps.Keys(networkFiles())), []string{path.Dir(extraFile)})...)
		extra, _ := readFile(extraFile) // the workload may have removed it
		ours.sortBundles(findBundles(env), extra)
		ours.sortKeystores(findKeystores(env))
		return nil
	})
	return ours, err
}

// sortBundles leaves out a system bundle that only Paddock has touched, and takes its
// authorities out of the others.
func (o *ownFiles) sortBundles(paths []string, extra []byte) {
	whole, _ := readFile(bundleFile)
	system := existing(systemBundle)
	for _, file := range paths {
		bundle, err := readFile(file)
		if err != nil || len(extra) == 0 {
			continue
		}
		if slices.Contains(system, file) && bytes.Equal(bundle, whole) {
			o.paths = append(o.paths, file)
			for _, link := range openSSLBundles {
				if target, _ := os.Readlink(link); target == systemBundle {
					o.paths = append(o.paths, link)
				}
			}
		}
		bundle = bytes.ReplaceAll(bundle, joinPEM(nil, extra), nil)
		for block, rest := pem.Decode(extra); block != nil; block, rest = pem.Decode(rest) {
			bundle = bytes.ReplaceAll(bundle, pem.EncodeToMemory(block), nil)
		}
		o.cleaned[file] = bundle
	}
}

// sortKeystores leaves out the keystores that nothing has changed since trust wrote
// them, which it did between writing extraFile and the first anchor.
func (o *ownFiles) sortKeystores(paths []string) {
	first, err1 := os.Stat(extraFile)
	last, err2 := os.Stat(debianAnchorDir + "/paddock-1.crt")
	if err1 != nil || err2 != nil {
		return
	}
	for _, file := range paths {
		if info, err := os.Stat(file); err == nil && !info.ModTime().Before(first.ModTime()) && !info.ModTime().After(last.ModTime()) {
			o.paths = append(o.paths, file)
		}
	}
}
