package admit

import (
	"net/http"
	"path"
	"strings"
)

// An action is what a request does with a job.
type action string

const (
	passThrough action = "" // nothing that stores or starts one

	// These carry their job.
	register action = "register"
	planJob  action = "plan"
	validate action = "validate"

	// These start a job that Nomad has stored. Each is also the end of its route.
	dispatch        action = "dispatch"
	dispatchPayload action = "dispatch/payload"
	revert          action = "revert"
	scale           action = "scale"
	force           action = "periodic/force"
	evaluate        action = "evaluate"
)

func (a action) carriesJob() bool { return a == register || a == planJob || a == validate }

type route struct {
	action action
	jobID  string // empty where only the body names the job
}

func routeOf(r *http.Request) (route, error) {
	// A target such as a:b has no path to judge, and b would be sent on as the whole target.
	if !strings.HasPrefix(r.URL.Path, "/") {
		return route{}, httpErrorf(http.StatusBadRequest, "the request has no path that starts with /")
	}
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodDelete:
		return route{}, nil
	}
	// A proxy between here and Nomad may clean the path, which could change its route.
	found, clean := match(r.URL.Path), path.Clean(r.URL.Path)
	if clean != r.URL.Path && (found.action != passThrough || match(clean).action != passThrough) {
		return route{}, httpErrorf(http.StatusBadRequest, `a job's path cannot have an empty, "." or ".." segment`)
	}
	return found, nil
}

// match routes as Nomad does, by the end of the decoded path, since a job's ID can
// have slashes. Nomad takes any end that it does not know for a registration, and
// versions know different ones. So every other path counts as a registration here,
// and passes through if it turns out to carry no job.
func match(path string) route {
	switch path {
	case "/v1/jobs":
		return route{action: register}
	case "/v1/validate/job":
		return route{action: validate}
	}
	rest, ok := strings.CutPrefix(path, "/v1/job/")
	if !ok {
		return route{}
	}
	for _, action := range []action{planJob, dispatch, dispatchPayload, revert, scale, force, evaluate} {
		if id, ok := strings.CutSuffix(rest, "/"+string(action)); ok {
			return route{action, id}
		}
	}
	return route{register, rest}
}
