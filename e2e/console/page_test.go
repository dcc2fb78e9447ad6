//go:build e2e

package console_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/console"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
)

// A fleet is a backend that only lists sandboxes, behind a network that can fail.
type fleet struct {
	client.Backend
	boxes           []client.Status
	listings        atomic.Int32
	isCut, isSilent atomic.Bool
	isUnlisted      atomic.Bool
}

func (f *fleet) Overview(context.Context, string) (client.Overview, error) {
	if f.isUnlisted.Load() {
		return client.Overview{}, errors.New("no cluster leader")
	}
	boxes := slices.Clone(f.boxes)
	boxes[0].HostRequests = []control.HostRequest{{Reason: fmt.Sprint("listing ", f.listings.Add(1))}}
	return client.Overview{Sandboxes: boxes}, nil
}

func (*fleet) Record(context.Context, client.Info) (*client.Record, error) {
	return nil, client.ErrNotFound
}

// open shows a console of 5,000 sandboxes, whose actions are all lost on the way.
func (f *fleet) open(t *testing.T) tab {
	for i := range 5000 {
		info := client.Info{ID: fmt.Sprintf("%04d", i), Name: fmt.Sprintf("agent-%04d", i), Namespace: "default", CreatedAt: time.Now()}
		f.boxes = append(f.boxes, client.Status{Info: info, State: records.State{Status: control.Running}})
	}
	f.boxes[0].Waiting = 1
	served := console.New(console.Config{Owner: &console.Owner{Secret: "SECRET", Client: client.New(f)}})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasPrefix(r.URL.Path, "/actions/"):
			http.Error(w, "the proxy gave up", http.StatusGatewayTimeout)
		case f.isCut.Load():
			panic(http.ErrAbortHandler)
		case f.isSilent.Load():
			<-r.Context().Done()
		default:
			served.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return openTab(t, server.URL+"/#secret=SECRET")
}

// tabTo presses Tab until the focus is on an element that has a text.
func (b tab) tabTo(text string) {
	b.t.Helper()
	for range 40 {
		b.Press("Tab")
		if b.Eval("document.activeElement.innerText") == text {
			return
		}
	}
	b.t.Fatalf("Tab does not reach %q", text)
}

func TestOneOfManySandboxesByKeyboard(t *testing.T) {
	f := new(fleet)
	b := f.open(t)
	b.Await("#list", "1–50 of 5,000")
	b.look("many")
	b.Press("/")
	b.Call("Input.insertText", map[string]any{"text": "agent-1234"})
	b.Await("#list", "agent-1234")
	t.Log("views took, in ms:", b.Eval(`performance.getEntriesByType("resource").filter(e => e.name.includes("/views/")).map(e => Math.round(e.duration))`))
	b.tabTo("agent-1234")
	b.Press("Enter")
	b.Await("#title", "agent-1234")
	b.tabTo("Quarantine…")
	b.Press("Enter")
	b.tabTo("Quarantine")
	b.Press("Enter")
	b.Await("#notice .failed", "may or may not have been done")
}

func TestAPageThatIsOutOfDateSaysSo(t *testing.T) {
	f := new(fleet)
	b := f.open(t)
	b.follow("#nav", "Inbox")
	b.tabTo("Grant")
	b.Await("#held:not([hidden])", "out of date")
	b.want(`[document.querySelector("#list").className, document.activeElement.innerText]`, "stack held,Grant")
	b.look("held")
	b.Eval(`document.activeElement.dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true, detail: 2}))`)
	b.want(`document.querySelector("#notice").innerText`, "")

	// A page is never made of two sandboxes' parts, even if the request for the second was lost.
	b.Eval(`location.hash = "sandbox?tab=preview&ref=0001"`)
	b.Await("#title", "agent-0001")
	f.isCut.Store(true)
	b.Eval(`location.hash = "sandbox?tab=preview&ref=0002"`)
	b.Await("#offline:not([hidden])", "did not answer")
	f.isCut.Store(false)
	b.Await("#title", "agent-0002")
	b.want(`[document.querySelector("#preview [name=ref]").value, document.querySelector("#offline").hidden]`, "0002,true")

	// A listing that fails leaves a terminal in place.
	b.Eval(`location.hash = "sandbox?tab=terminal&ref=0002"`)
	b.Await("#terminal", "Shift+Tab")
	f.isUnlisted.Store(true)
	b.Await("#offline:not([hidden])", "no cluster leader")
	b.want(`document.querySelector("#terminal").dataset.ref`, "0002")

	f.isSilent.Store(true)
	b.Await("#offline:not([hidden])", "still being asked")
	b.look("offline")
}
