package guest

import (
	"bufio"
	"bytes"
	"context"
	"encoding/pem"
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
func (srv *server) sendLayer(ctx context.Context, req agent.LayerRequest, s *wire.Stream) error {
	var resp agent.LayerResponse
	err := srv.current().inWorkloadRoot(func() error {
		resp.Located = existing(req.Locate...)
		return nil
	})
	if err != nil {
		return err
	}
	if err := s.Send(resp); err != nil {
		return err
	}
	list, err := io.ReadAll(s.Reader(wire.Stdin))
	if err != nil {
		return err
	}
	diff := overlay.Diff{Upper: agent.UpperDir, Merged: agent.RootDir, Replaced: strings.Split(string(list), "\x00")}
	if srv.vm != nil {
		diff.Replaced, err = overlay.Replaced(ctx, diff.Upper)
		if err != nil {
			return err
		}
	}
	added, err := srv.current().findAddedFiles(req.Omit)
	if err != nil {
		return err
	}
	diff.Omit, diff.Contents = added.has, added.cleaned
	if step := srv.current().step.Load(); req.Step && step != nil {
		if err := step.narrow(ctx, &diff); err != nil {
			return err
		}
	}

	return s.SendOutput(func(w *bufio.Writer) error { return diff.WriteLayer(ctx, w) })
}

// addedFiles are what Paddock has added to this sandbox. A snapshot leaves them out.
type addedFiles struct {
	paths []string
	// cleaned holds each bundle of authorities with the sandbox's own removed.
	cleaned map[string][]byte
}

func (o addedFiles) has(file string) bool { return isAnchor(file) || slices.Contains(o.paths, file) }

// isAnchor knows the names that writeAnchors gives, and those of update-ca-certificates' links to them.
func isAnchor(file string) bool {
	anchor, _ := path.Match("paddock-[0-9]*.[cp][re][tm]", path.Base(file))
	return anchor && (strings.HasPrefix(file, "/etc/") || path.Dir(file) == debianAnchorDir)
}

func (w *workload) findAddedFiles(more []string) (addedFiles, error) {
	w.mu.Lock()
	env := w.env
	w.mu.Unlock()

	added := addedFiles{cleaned: map[string][]byte{}}
	err := w.inWorkloadRoot(func() error {
		added.paths = existing(slices.Concat(more, slices.Collect(maps.Keys(networkFiles())), chromePolicies, []string{path.Dir(extraFile)})...)
		for _, link := range runcLinks {
			if target, _ := os.Readlink(link); target == runcWrapper {
				added.paths = append(added.paths, link)
			}
		}
		extra, _ := readFile(extraFile) // the workload may have removed it
		added.classifyBundles(findBundles(env), extra)
		added.classifyKeystores(findKeystores(env))
		return nil
	})
	return added, err
}

// classifyBundles leaves out a system bundle that only Paddock has touched, and takes its
// authorities out of the others.
func (o *addedFiles) classifyBundles(paths []string, extra []byte) {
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

// classifyKeystores leaves out the keystores that trust was the last to change. It knows
// them by their times, which fall between those of extraFile and the first anchor.
func (o *addedFiles) classifyKeystores(paths []string) {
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
