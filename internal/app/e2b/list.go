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
	if err := s.reconcile(c.Context(), c.key.Namespace); err != nil {
		return err
	}
	s.loadSaved(c.Context(), c.key.Namespace)

	found := slices.DeleteFunc(s.index.ownedBy(c.key), func(box *sandbox) bool { return !wanted(box) })
	details, errs := make([]detail, len(found)), make([]error, len(found))
	forEach(c.Context(), found, func(ctx context.Context, i int, box *sandbox) {
		switch d, err := s.detail(ctx, box); {
		case err == nil:
			details[i] = d
		case errors.Is(err, wire.Ended):
			s.index.remove(box) // so that it is listed if it is saved
		default:
			errs[i] = errorf(http.StatusServiceUnavailable, "sandbox %s does not answer: %v", box.Name, err)
		}
	})
	if err := errors.Join(errs...); err != nil {
		return err
	}
	for _, saved := range s.index.ended(c.key) {
		if wanted(saved.sandbox) {
			details = append(details, s.savedDetail(saved))
		}
	}
	details = slices.DeleteFunc(details, func(d detail) bool {
		return d.SandboxID == "" || len(states) > 0 && !slices.Contains(states, string(d.State))
	})
	return replyPage(c, details, func(d detail) (time.Time, string) { return d.StartedAt, d.SandboxID })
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

// replyPage answers with the page of items that the query asks for, by default the
// newest first. A token is a place in that order, so it outlasts the item that it names.
func replyPage[T any](c *call, items []T, identify func(T) (time.Time, string)) error {
	query := c.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	if err != nil || limit < 1 {
		return invalid("limit takes a positive number")
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return invalid("order takes asc or desc")
	}
	place := func(item T) string {
		at, id := identify(item)
		return fmt.Sprintf("%020d-%s", at.UnixNano(), id)
	}
	slices.SortFunc(items, func(a, b T) int { return direction * cmp.Compare(place(a), place(b)) })
	if token := query.Get("nextToken"); token != "" {
		items = slices.DeleteFunc(items, func(item T) bool { return direction*cmp.Compare(place(item), token) <= 0 })
	}
	limit = min(limit, maxPage)
	if len(items) > limit {
		items = items[:limit]
		c.w.Header().Set("X-Next-Token", place(items[limit-1]))
	}
	return c.reply(http.StatusOK, append([]T{}, items...))
}
