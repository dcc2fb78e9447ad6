package admit

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

const (
	queryTimeout = time.Minute
	maxReply     = 64 << 20 // a job's versions come together
)

// query sends the proxy's own request to Nomad, with the caller's token. If Nomad refuses
// it, the error is an [httpError] with Nomad's reply.
func (p *Proxy) query(c *call, method, path string, body []byte, reply any) error {
	ctx, cancel := context.WithTimeout(c.request.Context(), queryTimeout)
	defer cancel()
	target := *p.config.Nomad
	target.Path, target.RawQuery = path, url.Values{"namespace": {c.namespace}, "region": {c.region}}.Encode()
	request, err := http.NewRequestWithContext(ctx, method, target.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header = c.credentials()
	response, err := p.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(io.LimitReader(response.Body, maxReply))
	if err != nil {
		return err
	}
	if response.StatusCode >= http.StatusBadRequest {
		return httpError{response.StatusCode, string(data)}
	}
	return json.Unmarshal(data, reply)
}

// storedJob fetches the job that a call would start.
func (p *Proxy) storedJob(c *call) (*api.Job, error) {
	// The job's own route would take an ID that ends in /summary for another's summary.
	var history api.JobVersionsResponse
	if err := p.query(c, http.MethodGet, "/v1/job/"+c.jobID+"/versions", nil, &history); err != nil {
		return nil, err
	}
	var found *api.Job
	for _, job := range nonNil(history.Versions) {
		version := value(job.Version)
		if c.action == revert && version == c.fields.JobVersion || c.action != revert && (found == nil || version > value(found.Version)) {
			found = job
		}
	}
	if found == nil {
		return nil, httpErrorf(http.StatusNotFound, "job %q has no version %d", c.jobID, c.fields.JobVersion)
	}
	return found, nil
}

// maySubmit returns nil if Nomad lets the caller submit such a job. No route answers
// that question, but a plan needs the same permission and changes nothing. The job that is
// planned is empty, and has this one's driver, since a namespace may disable others.
func (p *Proxy) maySubmit(c *call, job *api.Job) error {
	const id = "paddock-admit-probe"
	driver := driverName
	if tasks := tasksOf(job); len(tasks) > 0 {
		driver = cmp.Or(tasks[0].Driver, driver)
	}
	group := api.NewTaskGroup("probe", 0).AddTask(api.NewTask("probe", driver))
	probe, err := json.Marshal(api.JobPlanRequest{Job: &api.Job{ID: new(id), Type: new(api.JobTypeBatch), TaskGroups: []*api.TaskGroup{group}}})
	if err != nil {
		return err
	}
	err = p.query(c, http.MethodPut, "/v1/job/"+id+"/plan", probe, new(struct{}))
	if reply, ok := errors.AsType[httpError](err); ok {
		return httpError{reply.status, strings.ReplaceAll(reply.text, strconv.Quote(id), strconv.Quote(value(job.ID)))}
	}
	return err
}
