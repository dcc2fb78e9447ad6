package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxPage is the most items in one answer, and the default.
const maxPage = 100

func (s *Server) list(c *call) error {
	query := c.URL.Query()
	if err := onlyParameters(query, "metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"); err != nil {
		return err
	}
	wanted, err := filterOf(query)
	if err != nil {
		return err
	}
	states := strings.FieldsFunc(strings.Join(query["state"], ","), func(r rune) bool { return r == ',' })
	if slices.ContainsFunc(states, func(state string) bool { return state != "running" && state != "paused" }) {
		return invalid("state takes running, paused or both")
	}
	page, err := pageOf(query)
	if err != nil {
		return err
	}
	if err := s.reconcile(c.Context(), c.key.Namespace); err != nil {
		return err
	}
	s.loadSaved(c.Context(), c.key.Namespace)

	boxes := slices.DeleteFunc(s.index.allOf(c.key), func(box *sandbox) bool { return !wanted(box) })
	boxes = fromToken(page, boxes, func(box *sandbox) (time.Time, string) { return box.AssignedAt, box.Name })
	// Only as many are asked as fill the page, and show whether there is another.
	var details []detail
	for some := range slices.Chunk(boxes, page.limit+1) {
		found, err := s.details(c.Context(), c.key, some)
		if err != nil {
			return err
		}
		details = append(details, slices.DeleteFunc(found, func(d detail) bool {
			return len(states) > 0 && !slices.Contains(states, string(d.State))
		})...)
		if len(details) > page.limit {
			break
		}
	}
	return replyPage(c, details, func(d detail) (time.Time, string) { return d.StartedAt, d.SandboxID })
}

// details describes those of a key's sandboxes that are still running or saved.
func (s *Server) details(ctx context.Context, key *apikey.Key, boxes []*sandbox) ([]detail, error) {
	details, errs := make([]detail, len(boxes)), make([]error, len(boxes))
	forEach(ctx, boxes, func(ctx context.Context, i int, box *sandbox) {
		if box.ID == "" { // it is only saved
			return
		}
		switch d, err := s.detail(ctx, box); {
		case err == nil:
			details[i] = d
		case !errors.Is(err, wire.Ended):
			errs[i] = errorf(http.StatusServiceUnavailable, "sandbox %s does not answer: %v", box.Name, err)
		}
	})
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	var (
		ended []*sandbox
		nodes []string
	)
	for i, box := range boxes {
		if details[i].SandboxID == "" {
			ended, nodes = append(ended, box), append(nodes, box.Node)
		}
	}
	details = slices.DeleteFunc(details, func(d detail) bool { return d.SandboxID == "" })
	if len(ended) == 0 {
		return details, nil
	}
	saved := s.loadSaved(ctx, key.Namespace, nodes...)
	for _, box := range ended {
		if box.ID != "" {
			s.index.remove(box)
		}
		if found := named(saved, key, box.Name); found != nil {
			details = append(details, s.savedDetail(found))
		}
	}
	return details, nil
}

func onlyParameters(query url.Values, known ...string) error {
	for name := range query {
		if !slices.Contains(known, name) {
			return invalid("the parameter %.100q is not supported", name)
		}
	}
	return nil
}

func filterOf(query url.Values) (func(*sandbox) bool, error) {
	metadata, err := url.ParseQuery(query.Get("metadata"))
	if err != nil {
		return nil, invalid("metadata is not a URL's query: %v", err)
	}
	var after time.Time
	if text := query.Get("startedAfter"); text != "" {
		if err := after.UnmarshalText([]byte(text)); err != nil {
			return nil, invalid("startedAfter is not a time such as 2030-01-31T12:00:00Z")
		}
	}
	template := query.Get("template")
	return func(box *sandbox) bool {
		for name := range metadata {
			if value, ok := box.Metadata[unescape(name)]; !ok || value != unescape(metadata.Get(name)) {
				return false
			}
		}
		return !box.AssignedAt.Before(after) && (template == "" || template == box.Template)
	}, nil
}

// unescape undoes the second round of escaping that the SDKs give metadata.
func unescape(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}

// A page is a part of a listing, by default the newest first. A token is a place in that
// order, so it outlasts the item that it names.
type page struct {
	limit, direction int
	token            string
}

func pageOf(query url.Values) (page, error) {
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	if err != nil || limit < 1 {
		return page{}, invalid("limit takes a positive number")
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return page{}, invalid("order takes asc or desc")
	}
	return page{min(limit, maxPage), direction, query.Get("nextToken")}, nil
}

func place(at time.Time, id string) string { return fmt.Sprintf("%020d-%s", at.UnixNano(), id) }

// fromToken returns the items of a page and of all after it, in order.
func fromToken[T any](p page, items []T, identify func(T) (time.Time, string)) []T {
	if p.token != "" {
		items = slices.DeleteFunc(items, func(item T) bool { return p.direction*cmp.Compare(place(identify(item)), p.token) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int {
		aAt, aID := identify(a)
		bAt, bID := identify(b)
		return p.direction * cmp.Or(cmp.Compare(aAt.UnixNano(), bAt.UnixNano()), cmp.Compare(aID, bID))
	})
	return items
}

// replyPage answers with the page of items that the query asks for.
func replyPage[T any](c *call, items []T, identify func(T) (time.Time, string)) error {
	p, err := pageOf(c.URL.Query())
	if err != nil {
		return err
	}
	items = fromToken(p, items, identify)
	if len(items) > p.limit {
		items = items[:p.limit]
		c.w.Header().Set("X-Next-Token", place(identify(items[p.limit-1])))
	}
	return c.reply(http.StatusOK, append([]T{}, items...))
}
