package e2b

import (
	"context"
	"crypto/hmac"
	"errors"
	"net/http"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/volumefiles"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// routeVolumeContent serves a volume's files to whoever has its token.
func (s *Server) routeVolumeContent(mux *http.ServeMux) {
	mux.HandleFunc("/volumecontent/{id}/{kind}", func(w http.ResponseWriter, r *http.Request) {
		var answer func(http.ResponseWriter)
		err := s.useVolume(r, func(box *client.Sandbox, dir string) error {
			guest, err := box.Guest(r.Context())
			if err == nil {
				answer, err = volumefiles.Serve(w, r, r.PathValue("kind"), guest, dir)
			}
			return err
		})
		if errors.Is(err, volumefiles.ErrCutShort) {
			panic(http.ErrAbortHandler)
		}
		if err != nil {
			failure := toAPIError(err)
			volumefiles.WriteError(w, r, failure.Status, failure.Message)
			return
		}
		answer(w) // only now, when a change has been written out and the volume is free again
	})
}

// useVolume calls use with a sandbox that has the volume of a request at dir. That is the
// key's own, if one has the volume.
func (s *Server) useVolume(r *http.Request, use func(box *client.Sandbox, dir string) error) error {
	ctx, id := r.Context(), r.PathValue("id")
	key, err := s.authenticateVolume(r, id)
	if err != nil {
		return err
	}
	v, err := s.findVolume(ctx, key, id)
	if err != nil {
		return err
	}
	holder, err := s.holderOf(ctx, key, v)
	if err != nil {
		return err
	}
	if holder != nil {
		return use(holder.Sandbox, holder.volumePath(v))
	}
	turn := s.accounts[key.Name].volumes
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	if _, err := s.findVolume(ctx, key, id); err != nil { // or one that was deleted during the wait would be made again
		return err
	}
	return s.withVolume(ctx, key, v.Name, v.stored.Node, func(box *client.Sandbox) error { return use(box, volumeDir) })
}

func (s *Server) authenticateVolume(r *http.Request, id string) (*apikey.Key, error) {
	token := []byte(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	id = id[:min(len(id), 100)] // anybody can have every key tried with it
	for _, key := range s.Keys {
		if !hmac.Equal(token, []byte(volumeToken(key, id))) {
			continue
		}
		if !key.Allow() {
			return nil, errTooFast
		}
		return key, nil
	}
	return nil, errorf(http.StatusUnauthorized, "this needs the volume's token, as a bearer token")
}

// holderOf returns the key's sandbox that has a volume, or nil.
func (s *Server) holderOf(ctx context.Context, key *apikey.Key, v volume) (*sandbox, error) {
	if err := s.reconcile(ctx, key.Namespace); err != nil {
		return nil, err
	}
	for _, box := range s.index.ownedBy(key) {
		if box.volumePath(v) == "" {
			continue
		}
		d, err := box.Describe(ctx)
		if errors.Is(err, wire.Ended) {
			continue
		}
		if err == nil && d.Status == control.Paused { // waking it would start its clock
			return nil, errorf(http.StatusConflict, "the volume is in use by the paused sandbox %s: resume or kill that first", box.Name)
		}
		return box, err
	}
	return nil, nil
}
