package client

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	nomad "github.com/hashicorp/nomad/api"
)

// A Nomad agent that is shutting down reports success for requests that it can no longer
// forward to the servers. Its empty reply would read as "nothing found" or as "done", so the
// functions in this file check who answered.

var errNoAnswer = errors.New("the Nomad agent is shutting down; try again")

func newAPI() (*nomad.Client, error) {
	api, err := nomad.NewClient(nomad.DefaultConfig())
	if err != nil {
		return nil, fmt.Errorf("the NOMAD_* variables cannot be used: %w", err)
	}
	return api, nil
}

func query(ctx context.Context, namespace string) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx)
}

func write(ctx context.Context, namespace string) *nomad.WriteOptions {
	return (&nomad.WriteOptions{Namespace: namespace}).WithContext(ctx)
}

// fromServers passes on the result of a query, if a server gave it.
func fromServers[T any](result T, meta *nomad.QueryMeta, err error) (T, error) {
	if err == nil && !meta.KnownLeader && meta.LastIndex == 0 {
		err = errNoAnswer
	}
	return result, err
}

func isMissing(err error) bool {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	return ok && reply.StatusCode() == http.StatusNotFound
}

// readAllocation reads an allocation, which is missing only if the servers say so. A 404
// does not tell who gave it, and a list does.
func readAllocation(api *nomad.Client, id string, q *nomad.QueryOptions) (*nomad.Allocation, *nomad.QueryMeta, error) {
	alloc, meta, err := api.Allocations().Info(id, q)
	if !isMissing(err) {
		return alloc, meta, err
	}
	byID := query(q.Context(), q.Namespace)
	byID.Prefix = id
	found, listErr := fromServers(api.Allocations().List(byID))
	if listErr != nil {
		return nil, nil, listErr
	}
	if len(found) > 0 {
		return nil, nil, errNoAnswer // the 404 was from this agent's predecessor
	}
	return nil, nil, err
}

// deregister stops a job, or purges it. One that does not exist is no error.
func deregister(ctx context.Context, api *nomad.Client, namespace, job string, purge bool) error {
	_, meta, err := api.Jobs().Deregister(job, purge, write(ctx, namespace))
	if err == nil && meta.LastIndex == 0 { // nothing was written, as when there is no such job
		_, err = fromServers(api.Jobs().Allocations(job, false, query(ctx, namespace)))
	}
	if isMissing(err) {
		return nil
	}
	return err
}
