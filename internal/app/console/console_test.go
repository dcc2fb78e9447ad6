package console

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
)

// A fleet is a backend that only lists sandboxes, and counts how often.
type fleet struct {
	client.Backend
	boxes    []client.Status
	listings atomic.Int32
	// delay is added to the second that a listing takes.
	delay atomic.Int64
	err   error
}

func (f *fleet) Overview(context.Context, string) (client.Overview, error) {
	f.listings.Add(1)
	time.Sleep(time.Second + time.Duration(f.delay.Load()))
	return client.Overview{Sandboxes: f.boxes}, f.err
}

func consoleOf(f *fleet) http.Handler {
	return New(Config{Owner: &Owner{Secret: "SECRET", Client: client.New(f)}})
}

func get(h http.Handler, url string, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(http.MethodGet, url, nil), httptest.NewRecorder()
	r.Header.Set("Authorization", "Bearer SECRET")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	h.ServeHTTP(w, r)
	return w
}

func TestWhoIsAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := consoleOf(new(fleet))
		const view = "http://127.0.0.1:4682/views/sandboxes"
		for name, test := range map[string]struct {
			got  *httptest.ResponseRecorder
			want int
		}{
			"the owner":                       {get(h, view, "Origin", "http://127.0.0.1:4682"), http.StatusOK},
			"no secret":                       {get(h, view, "Authorization", ""), http.StatusUnauthorized},
			"a wrong secret":                  {get(h, view, "Authorization", "Bearer SECRE"), http.StatusUnauthorized},
			"a terminal with no secret":       {get(h, "http://localhost/terminal"), http.StatusUnauthorized},
			"a rebound name":                  {get(h, "http://evil.test:4682/views/sandboxes"), http.StatusMisdirectedRequest},
			"another port":                    {get(h, view, "Origin", "http://127.0.0.1:3000"), http.StatusForbidden},
			"a preview's socket":              {get(h, "http://localhost/terminal", "Origin", "http://a.localhost", "Sec-WebSocket-Protocol", "x, SECRET"), http.StatusForbidden},
			"the console on a preview's name": {get(h, "http://a.localhost:4682/views/sandboxes"), http.StatusForbidden},
		} {
			if test.got.Code != test.want {
				t.Errorf("%s got %d, want %d: %s", name, test.got.Code, test.want, test.got.Body)
			}
		}
	})
}

func TestWhatIsNotKnownIsNotShownAsNothing(t *testing.T) {
	silent := []client.Status{{State: records.State{Status: control.Unknown}}}
	uncounted := []client.Status{{State: records.State{Status: control.Running}, Uncounted: true}}
	for _, test := range []struct {
		fleet              *fleet
		view, want, refuse string
	}{
		{new(fleet), "sandboxes", "No sandbox is running", "caveat"},
		{new(fleet), "inbox", "Nothing is waiting", "caveat"},
		{&fleet{err: errors.New("no leader")}, "sandboxes", "no leader", "No sandbox is running"},
		{&fleet{boxes: silent}, "inbox", "1 of the sandboxes did not answer", "Nothing is waiting"},
		{&fleet{boxes: silent}, "sandboxes", `"Denials">?`, `"Tokens">0`},
		{&fleet{boxes: []client.Status{{Info: client.Info{ID: "a", Node: "n"}, State: records.State{Status: control.Running}}}}, "sandbox?tab=preview&ref=a", "Nomad may then start it again", "for good"},
		{&fleet{boxes: uncounted}, "sandboxes", "the records job", `"Denials">0`},
	} {
		synctest.Test(t, func(t *testing.T) {
			page := get(consoleOf(test.fleet), "http://localhost/views/"+test.view).Body.String()
			if !strings.Contains(page, test.want) || strings.Contains(page, test.refuse) {
				t.Errorf("want %q and not %q in:\n%s", test.want, test.refuse, page)
			}
		})
	}
}

func TestAnOldAnswerSaysItsAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := new(fleet)
		h := consoleOf(f)
		if page := get(h, "http://localhost/views/inbox").Body.String(); strings.Contains(page, "as of") {
			t.Errorf("a fresh page is:\n%s", page)
		}
		f.delay.Store(int64(time.Minute))
		var page string
		for range 15 {
			time.Sleep(2 * time.Second)
			page = get(h, "http://localhost/views/inbox").Body.String()
		}
		if !strings.Contains(page, "as of 31s ago") {
			t.Errorf("while the listing hangs, the page is:\n%s", page)
		}
		time.Sleep(time.Minute)
	})
}

func TestManySandboxesAndManyTabs(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	synctest.Test(t, func(t *testing.T) {
		f := new(fleet)
		for i := range 5000 {
			f.boxes = append(f.boxes, client.Status{Info: client.Info{ID: fmt.Sprint(i), Name: fmt.Sprint("<b>\u202eagent-", i)}, State: records.State{Status: control.Running}})
		}
		f.boxes[7].Labels = map[string]string{"batch.id": "nightly"}
		h := consoleOf(f)
		if page := get(h, "http://localhost/views/batches").Body.String(); !strings.Contains(page, "nightly") || !strings.Contains(page, "1 running") {
			t.Errorf("the batches are:\n%s", page)
		}
		page := get(h, "http://localhost/views/sandboxes").Body.String()
		if len(page) > 50<<10 || !strings.Contains(page, "1–50 of 5,000") || !strings.Contains(page, `&lt;b&gt;\u202eagent-`) {
			t.Errorf("the page has %d bytes:\n%.3000s", len(page), page)
		}
		began := time.Now()
		for range 60 {
			get(h, "http://localhost/views/inbox")
			time.Sleep(time.Second / 2)
		}
		// A listing takes a second, and then rests for five.
		if n, took := f.listings.Load(), time.Since(began); n < 5 || n > 6 || took != 30*time.Second {
			t.Errorf("30 seconds of requests made %d listings, and took %s", n, took)
		}
		time.Sleep(time.Second)
	})
}

func TestAPreviewsReplyStaysInItsOrigin(t *testing.T) {
	reply := &http.Response{Request: httptest.NewRequest(http.MethodGet, "http://localhost:3000/", nil), Header: http.Header{
		"Set-Cookie": {previewCookie + "=mine; Domain=console.test"}, "Clear-Site-Data": {`"*"`}, "Location": {"http://localhost:3000/login"},
	}}
	if err := confine(reply); err != nil {
		t.Fatal(err)
	}
	cookie := reply.Cookies()[0]
	if cookie.Domain != "" || cookie.Name == previewCookie || reply.Header.Get("Clear-Site-Data") != "" || reply.Header.Get("Location") != "/login" {
		t.Errorf("the headers are %v", reply.Header)
	}
}

func TestAShorterScreenKeepsTheLatestLines(t *testing.T) {
	s := newScreen(t.Context(), process.Size{Rows: 5, Cols: 20})
	_, writeErr := s.Write([]byte("1\r\n2\r\n3\r\n4\r\n5"))
	if err := errors.Join(writeErr, s.take(input{Rows: 2, Cols: 20})); err != nil {
		t.Fatal(err)
	}
	if shown, _ := s.nextFrame(); shown.Count != 5 || shown.Lines[0][0].Text != "1" || shown.Lines[4][0].Text != "5" {
		t.Errorf("the screen is %v", shown)
	}
}

func TestAScreenShowsOnlyText(t *testing.T) {
	pieces := []string{"\x1b[", "\x1b]8;;", "\x1b", "\a", "2147483647", "?1049", "6n", "3", ";", "b", "r", "h", "H", "L", "m", "@", "\n", "\u202e", "\u0301", "漢", "\xff"}
	random := rand.New(rand.NewPCG(1, 2))
	for range 50 {
		s := newScreen(t.Context(), process.Size{Rows: 5, Cols: 20})
		var output []byte
		for range 300 {
			output = append(output, pieces[random.IntN(len(pieces))]...)
		}
		_, _ = s.Write(output) // it may give up, but not panic or hang
		shown, _ := s.nextFrame()
		if shown.Count < 5 {
			t.Fatalf("%q gave %d lines", output, shown.Count)
		}
		for _, line := range shown.Lines {
			for _, run := range line {
				if strings.ContainsAny(run.Text, "\x1b\a\u202e") {
					t.Fatalf("%q showed %q", output, run.Text)
				}
			}
		}
	}
}
