package e2b

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A volume of E2B's API is a named volume that belongs to a key, and so is on one node.

// volumeDir is where a sandbox that the server starts for a volume has it.
const volumeDir = "/mnt/volume"

var volumeNameSyntax = lazy.Regexp(`^[a-zA-Z0-9][\w-]{0,57}$`)

type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

type volume struct {
	// ID is never that of a later volume with the same name, so that a token ends with its volume.
	ID    string `json:"volumeID"`
	Name  string `json:"name"`
	Token string `json:"token,omitempty"`

	stored client.Volume
}

func volumeToken(key *apikey.Key, id string) string { return key.Token("volume " + id) }

// volumes returns a key's volumes. If some nodes do not answer, it returns the others' with the error.
func (s *Server) volumes(ctx context.Context, key *apikey.Key) ([]volume, error) {
	store := s.Client.VolumeStore()
	if store == nil {
		return nil, errorf(http.StatusNotImplemented, "volumes are not supported here")
	}
	stored, err := store.Volumes(ctx, key.Namespace)
	volumes := []volume{}
	for _, v := range stored {
		if v.Owner == key.Name {
			name, _ := plan.NamedVolume{Name: v.Name}.SplitName()
			id := digest(fmt.Append(nil, v.Node, v.Name, v.CreatedAt.UnixNano()))
			volumes = append(volumes, volume{ID: "vol_" + id, Name: name, stored: v})
		}
	}
	if err != nil {
		return volumes, errorf(http.StatusServiceUnavailable, "the volumes cannot all be listed: %v", err)
	}
	return volumes, nil
}

func (s *Server) findVolume(ctx context.Context, key *apikey.Key, idOrName string) (volume, error) {
	volumes, err := s.volumes(ctx, key)
	for _, v := range volumes {
		if v.ID == idOrName || v.Name == idOrName {
			v.Token = volumeToken(key, v.ID)
			return v, nil
		}
	}
	if err != nil {
		return volume{}, err
	}
	return volume{}, errorf(http.StatusNotFound, "this key has no volume %.200q", idOrName)
}

// chooseVolumes puts the volumes that a create asks for in its options.
func (s *Server) chooseVolumes(ctx context.Context, key *apikey.Key, mounts []volumeMount, opts *options) error {
	if len(mounts) > plan.MaxVolumes {
		return invalid("a sandbox can have up to %d volumes", plan.MaxVolumes)
	}
	for i, mount := range mounts {
		v, err := s.findVolume(ctx, key, mount.Name)
		if err != nil {
			return err
		}
		if i > 0 && v.stored.Node != opts.VolumeNode {
			return invalid("the volumes %s and %s are on different nodes, so no sandbox can have both", mounts[0].Name, v.Name)
		}
		opts.Volumes, opts.VolumeNode = append(opts.Volumes, volumeMount{v.Name, mount.Path}), v.stored.Node
	}
	return nil
}

// addVolumes gives a spec the volumes of the options, under the names that their key knows.
func (o options) addVolumes(spec *client.Spec) error {
	if len(o.Volumes) == 0 {
		return nil
	}
	if spec.Node != "" && spec.Node != o.VolumeNode {
		return invalid("the volume %s is not on the node that has the template's snapshot", o.Volumes[0].Name)
	}
	spec.Node, spec.Spec.Volumes = o.VolumeNode, slices.Clone(spec.Spec.Volumes)
	for _, mount := range o.Volumes {
		spec.Spec.Volumes = append(spec.Spec.Volumes, policy.VolumeSpec{Name: mount.Name, Path: mount.Path})
	}
	return nil
}

// withVolume calls use with a new sandbox that has only one of a key's volumes, at volumeDir, since
// the host mounts none. The volume is made if the node lacks it. The caller holds the account's volumes.
func (s *Server) withVolume(ctx context.Context, key *apikey.Key, name, node string, use func(*client.Sandbox) error) error {
	template, ok := s.template(key, BaseTemplate)
	if i := slices.IndexFunc(s.Templates, func(t policy.Template) bool { return t.Serves(key.Namespace) }); !ok && i >= 0 {
		template, ok = s.Templates[i], true
	}
	if !ok {
		return errorf(http.StatusNotImplemented, "volumes need a template of the operator's, from which to start a sandbox for them")
	}
	spec := client.Spec{Node: node, Request: template.Request}
	from := spec.Spec
	spec.Namespace, spec.Spec = key.Namespace, policy.Spec{
		Image: from.Image, Snapshot: from.Snapshot, SnapshotDiskOnly: from.Snapshot != "", Isolation: from.Isolation, Limits: from.Limits,
		Volumes: []policy.VolumeSpec{{Name: plan.OwnedVolumeName(name, key.Name), Path: volumeDir}},
	}
	return s.startFor(ctx, key, spec, func(box *client.Sandbox) error {
		if err := use(box); err != nil {
			return err
		}
		return s.releaseVolume(ctx, box)
	})
}

// releaseVolume ends a sandbox of withVolume, which writes out what it has changed.
func (s *Server) releaseVolume(ctx context.Context, box *client.Sandbox) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := box.Remove(ctx); err != nil {
		return fmt.Errorf("end the sandbox that had the volume: %w", err)
	}
	return nil
}

func (s *Server) createVolume(c *call) error {
	var req struct {
		Name string `json:"name"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if !volumeNameSyntax.MatchString(req.Name) {
		return invalid("a volume's name takes up to 58 letters, digits, - and _, the first a letter or a digit")
	}
	ctx, turn := c.Context(), s.accounts[c.key.Name].volumes
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	volumes, err := s.volumes(ctx, c.key)
	switch {
	case err != nil:
		return err
	case slices.ContainsFunc(volumes, func(v volume) bool { return v.Name == req.Name }):
		return errorf(http.StatusConflict, "this key already has a volume named %s", req.Name)
	case len(volumes) >= c.key.MaxVolumes:
		return errorf(http.StatusTooManyRequests, "this key may have %d volumes: delete one, or have the operator raise its max_volumes", c.key.MaxVolumes)
	}
	if err := s.withVolume(ctx, c.key, req.Name, "", func(box *client.Sandbox) error { return openToAllUsers(ctx, box) }); err != nil {
		return err
	}
	made, err := s.findVolume(ctx, c.key, req.Name)
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, made)
}

// openToAllUsers lets the users of any template write to a new volume.
func openToAllUsers(ctx context.Context, box *client.Sandbox) error {
	guest, err := box.Guest(ctx)
	if err != nil {
		return err
	}
	_, err = guest.SetAttributes(ctx, interact.Path{Path: volumeDir}, interact.Attributes{Mode: new(uint32(0o777))})
	return err
}

func (s *Server) listVolumes(c *call) error {
	volumes, err := s.volumes(c.Context(), c.key)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, volumes)
}

func (s *Server) getVolume(c *call) error {
	v, err := s.findVolume(c.Context(), c.key, c.PathValue("id"))
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, v)
}

func (s *Server) deleteVolume(c *call) error {
	ctx, turn := c.Context(), s.accounts[c.key.Name].volumes
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	v, err := s.findVolume(ctx, c.key, c.PathValue("id"))
	if err != nil {
		return err
	}
	s.loadSaved(ctx, c.key.Namespace, v.stored.Node)
	for _, saved := range s.index.ended(c.key) { // which would find an empty one in its place
		if saved.volumePath(v) != "" {
			return errorf(http.StatusConflict, "the volume is in use by the paused sandbox %s: kill that first", saved.Name)
		}
	}
	if err := s.Client.VolumeStore().RemoveVolume(ctx, v.stored); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

// volumePath returns where the options mount a volume, or "".
func (o options) volumePath(v volume) string {
	for _, mount := range o.Volumes {
		if mount.Name == v.Name && o.VolumeNode == v.stored.Node {
			return mount.Path
		}
	}
	return ""
}
