package admit

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path"
	"reflect"
	"strings"
	"testing"
)

// FuzzCall shows that what goes on to Nomad, read again, is what was judged.
func FuzzCall(f *testing.F) {
	f.Add("/v1/jobs", "namespace=a", `{"job": {"ID": "x", "namespace": "b", "TaskGroups": [{"Tasks": [{"Driver": "paddock", "Config": {"image": "i"}}]}]}}`)
	f.Add("/v1/job/a/b/scale", "region=r", `{"JobID": "a/b", "Count": 1e0, "Namespace": "b"}`)
	f.Add("/v1/job/a/dispatch/payload", "", `{"Job": {"ID": "a/dispatch/payload"}}`)
	f.Add("/v1/validate/job", "namespace=a;namespace=b", `{"Job": {"Nameſpace": "a"}, "Other": [1.50]}`)
	f.Add("/v1//x/../jobs", "", `{"Job": null, "JOB": {}}`)
	f.Fuzz(func(t *testing.T, target, query, body string) {
		r := &http.Request{Method: http.MethodPost, URL: &url.URL{Path: target, RawQuery: query}, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(body))}
		route, err := routeOf(r)
		if err != nil {
			return
		} else if tidy := match(path.Clean(target)); tidy != route {
			t.Fatalf("the route is %v, and %v once it is tidied", route, tidy)
		}
		judged, err := readCall(httptest.NewRecorder(), r, route)
		if err != nil || route.action == passThrough {
			return
		}
		sent, err := readCall(httptest.NewRecorder(), judged.outgoing(), route)
		if err != nil || !reflect.DeepEqual(sent.fields, judged.fields) || sent.namespace != judged.namespace || sent.region != judged.region {
			t.Errorf("judged %+v, and sent %+v: %v", judged, sent, err)
		}
	})
}
