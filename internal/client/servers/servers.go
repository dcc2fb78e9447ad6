// Package servers gets the word of Nomad's servers through any agent.
//
// A Nomad client that is shutting down reports success for the requests that it can no
// longer forward. Its empty reply reads as "nothing found", or as "done".
package servers

import (
	"context"
	"errors"
	"net/http"

	nomad "github.com/hashicorp/nomad/api"
)

// ErrNoAnswer is the error for a reply that no server gave.
var ErrNoAnswer = errors.New("the Nomad agent is shutting down; try again")

// Answer passes on the result of a query, if a server gave it.
func Answer[T any](result T, meta *nomad.QueryMeta, err error) (T, error) {
	if err == nil && !meta.KnownLeader && meta.LastIndex == 0 {
		err = ErrNoAnswer
	}
	return result, err
}

// IsMissing reports whether err is a 404.
func IsMissing(err error) bool {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	return ok && reply.StatusCode() == http.StatusNotFound
}

// Allocation reads an allocation, which is missing only if the servers say so. A 404 does
// not tell who gave it, and a list does.
func Allocation(client *nomad.Client, id string, q *nomad.QueryOptions) (*nomad.Allocation, *nomad.QueryMeta, error) {
	alloc, meta, err := client.Allocations().Info(id, q)
	if IsMissing(err) {
		byID := (&nomad.QueryOptions{Namespace: q.Namespace, Prefix: id}).WithContext(q.Context())
		if found, err := Answer(client.Allocations().List(byID)); err != nil {
			return nil, nil, err
		} else if len(found) > 0 {
			return nil, nil, ErrNoAnswer // the 404 was from this agent's predecessor
		}
	}
	return alloc, meta, err
}

// Deregister stops a job, or purges it. One that does not exist is no error.
func Deregister(ctx context.Context, client *nomad.Client, namespace, job string, purge bool) error {
	_, meta, err := client.Jobs().Deregister(job, purge, (&nomad.WriteOptions{Namespace: namespace}).WithContext(ctx))
	if err == nil && meta.LastIndex == 0 { // nothing was written, as when there is no such job
		_, err = Answer(client.Jobs().Allocations(job, false, (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx)))
	}
	if IsMissing(err) {
		return nil
	}
	return err
}
