package build

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

// A Mount is a path that has other files while a command runs. Nothing is really mounted: they
// are copied there, and the step's result leaves out every change at or below the path.
type Mount struct {
	// Target is clean and absolute.
	Target string
	// Source is the file or directory to put there. Without one, Target is a directory.
	Source *Source `json:"-"`
	// Hide takes away what the image has at Target.
	Hide bool
	// UID, GID and Mode are given to Target, unless they are nil.
	UID, GID, Mode *uint32
}

func (m Mount) files() Copy {
	if m.Source == nil {
		return Copy{Dest: m.Target + "/"}
	}
	return Copy{Dest: m.Target, Sources: []Source{*m.Source}}
}

// place takes the input of [Mount.files].
func (m Mount) place(ctx context.Context, guest interact.Client, in input) error {
	target := interact.Path{Path: m.Target}
	if m.Hide {
		if err := guest.Remove(ctx, target); err != nil {
			return err
		}
	}
	if err := in.send(ctx, guest, in.digest); err != nil {
		return err
	}
	if m.UID == nil && m.GID == nil && m.Mode == nil {
		return nil
	}
	_, err := guest.SetAttributes(ctx, target, interact.Attributes{UID: m.UID, GID: m.GID, Mode: m.Mode})
	return err
}
