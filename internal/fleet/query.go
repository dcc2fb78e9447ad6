package fleet

import (
	"context"
	"errors"
	"net/http"

	nomad "github.com/hashicorp/nomad/api"
)

var errAgentStopping = errors.New("the Nomad agent is shutting down; try again")

func query(ctx context.Context, namespace string) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx)
}

func write(ctx context.Context, namespace string) *nomad.WriteOptions {
	return (&nomad.WriteOptions{Namespace: namespace}).WithContext(ctx)
}

func isMissing(err error) bool {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	return ok && reply.StatusCode() == http.StatusNotFound
}

// fromServers passes on the result of a query, unless no server gave it. A Nomad client
// that is shutting down reports success for any query, and that it found nothing.
func fromServers[T any](result T, meta *nomad.QueryMeta, err error) (T, error) {
	if err == nil && !meta.KnownLeader && meta.LastIndex == 0 {
		err = errAgentStopping
	}
	return result, err
}

// allocation reads an allocation, which is missing only if the servers say so. A 404 does
// not tell who gave it, and a list does.
func (c *cluster) allocation(id string, q *nomad.QueryOptions) (*nomad.Allocation, *nomad.QueryMeta, error) {
	alloc, meta, err := c.client.Allocations().Info(id, q)
	if isMissing(err) {
		byID := query(q.Context(), q.Namespace)
		byID.Prefix = id
		if found, err := fromServers(c.client.Allocations().List(byID)); err != nil {
			return nil, nil, err
		} else if len(found) > 0 {
			return nil, nil, errAgentStopping // and another has taken its place
		}
	}
	return alloc, meta, err
}

// await returns an allocation once it is as wanted.
func (c *cluster) await(ctx context.Context, namespace, id string, wanted func(*nomad.Allocation) bool) (*nomad.Allocation, error) {
	for q := query(ctx, namespace); ; {
		alloc, meta, err := c.allocation(id, q)
		if err != nil || wanted(alloc) {
			return alloc, err
		}
		q.WaitIndex = meta.LastIndex
	}
}
