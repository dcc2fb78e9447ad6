package batch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// pins holds what each name that can move stood for in a batch's first result: the digest
// of each image or snapshot, and the commit of a repository's ref. Later trials start from the same.
//
// It is not safe for concurrent use.
type pins struct {
	request policy.Request
	first   map[hash]string
}

// keys returns the keys of a task's baseline, mounted images and repository. A snapshot or a local
// image is made on each node, so those are pinned node by node.
func (p pins) keys(task trial.Task, node string) (baseline, mounts, repository hash) {
	spec := p.request.Spec
	if task.Image != "" || task.Snapshot != "" {
		spec.Image, spec.Snapshot = task.Image, task.Snapshot
	}
	isLocal := func(image string) bool { return policy.IsLocalImage(strings.TrimSpace(image)) }
	var baselineNode, mountsNode string
	if spec.Snapshot != "" || plan.IsBuilt(spec.Image) || isLocal(spec.Image) {
		baselineNode = node
	}
	// A snapshot brings the mounts that it was made with.
	if spec.Snapshot != "" || slices.ContainsFunc(spec.ImageMounts, func(m policy.ImageMountSpec) bool { return isLocal(m.Image) }) {
		mountsNode = node
	}
	return hashOf(encode([]string{spec.Image, spec.Snapshot, baselineNode})), hashOf(encode([]string{spec.Snapshot, mountsNode})),
		hashOf(encode(cmp.Or(task.Workspace, spec.Workspace)))
}

// lookUp returns what a trial of the task must start from on a node, as far as that is known.
func (p pins) lookUp(task trial.Task, node string) trial.Pin {
	baseline, mounts, repository := p.keys(task, node)
	return trial.Pin{Digest: p.first[baseline], Mounts: strings.Fields(p.first[mounts]), Commit: p.first[repository]}
}

// add pins what a result of the task started from, and reports whether that agrees with earlier results.
func (p pins) add(task trial.Task, r Result) (agrees bool) {
	baseline, mounts, repository := p.keys(task, r.Node)
	sameBaseline, sameCommit := p.pin(baseline, r.BaselineDigest), p.pin(repository, r.Commit)
	sameMounts := p.pin(mounts, strings.Join(r.MountDigests, " "))
	return sameBaseline && sameMounts && sameCommit
}

// An ImageUse says what the name of an image stood for in a trial.
type ImageUse struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
}

// SortedImages sorts uses in place, and drops the repeats.
func SortedImages(uses []ImageUse) []ImageUse {
	slices.SortFunc(uses, func(a, b ImageUse) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Digest, b.Digest)) })
	return slices.Compact(uses)
}

// addImages pins a result's images for all tasks. The error names those that earlier results had otherwise.
func (p pins) addImages(r Result) error {
	var moved []string
	for _, use := range r.Images {
		key := hashOf(encode(use.Name))
		if !p.pin(key, use.Digest) {
			moved = append(moved, fmt.Sprintf("%q was %.19s and is now %.19s", use.Name, p.first[key], use.Digest))
		}
	}
	if moved == nil {
		return nil
	}
	return fmt.Errorf("trial %d of %s had other images than the batch's earlier trials, and does not count: %s: put them back, or choose another --out",
		r.Trial, r.ID, strings.Join(moved, "; "))
}

func (p pins) pin(key hash, value string) (agrees bool) {
	if value != "" && p.first[key] == "" {
		p.first[key] = value
	}
	return value == "" || p.first[key] == value
}
