package gateway

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// GitLab runs the lines of a description or a comment that look like "/merge", whether they come
// from its web pages or its API. These quick actions are thus a way around push_branches.

// maxGitLabText bounds a request that is searched for them. It is twice GitLab's limit on a description.
const maxGitLabText = 2 << 20

// quickAction matches any, since GitLab adds new ones. It does not match a path such as /usr/bin.
var quickAction = lazy.Regexp(`(?m)^[\s\pZ]*(/[\pL_]+)(?:[\s\pZ]|$)`)

// refuseQuickActions returns a denial unless a request is known to hold none.
func (x *exchange) refuseQuickActions(r *http.Request, c plan.Credential) error {
	body, err := x.peek(r, maxGitLabText)
	if err != nil {
		return err
	}
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	action, err := findQuickAction(r.URL.RawQuery, mediaType, body)
	if len(body) > maxGitLabText || codingOf(r.Header, "Content-Encoding") != "" {
		err = fmt.Errorf("it is compressed or over %s", plan.Size(maxGitLabText))
	}
	switch {
	case err != nil:
		return x.deny(r.Context(), x.target, plan.DenyUninspectable, "this request cannot be checked for quick actions, because %.200v; send plain JSON or a URL-encoded form", err)
	case action != "":
		return x.deny(r.Context(), x.target, plan.DenyCredentialScope,
			"credential %q has push_branches, and GitLab could run %.64q as a quick action, which may move a branch; start that line with other text, such as a backquote", c.Name, action)
	case len(body) > 0:
		r.Header.Set("Content-Type", mediaType) // with no other character set, so the upstream reads it as we did
	}
	return nil
}

// findQuickAction returns the first that is in any parameter of a request, or "".
func findQuickAction(query, mediaType string, body []byte) (string, error) {
	var texts []string
	switch {
	case len(body) == 0:
	case mediaType == "application/x-www-form-urlencoded":
		query += "&" + string(body)
	case mediaType == "application/json" && json.Valid(body):
		decoder := json.NewDecoder(bytes.NewReader(body))
		decoder.UseNumber() // or one that is too large would end the search
		for token, err := decoder.Token(); err == nil; token, err = decoder.Token() {
			if text, ok := token.(string); ok && strings.Contains(text, "/") {
				texts = append(texts, text)
			}
		}
	default:
		return "", errors.New("its body is neither valid JSON nor a form")
	}
	form, err := url.ParseQuery(query)
	if err != nil {
		return "", fmt.Errorf("its parameters do not parse: %w", err)
	}
	for _, values := range form {
		texts = append(texts, values...)
	}
	for _, text := range texts {
		// GitLab drops carriage returns, and Markdown ends a line at one.
		for _, reading := range []string{text, strings.ReplaceAll(text, "\r", "\n")} {
			if match := quickAction().FindStringSubmatch(strings.Map(dropInvisible, reading)); match != nil {
				return match[1], nil
			}
		}
	}
	return "", nil
}

func dropInvisible(r rune) rune {
	if r != '\n' && r != '\t' && (r == unicode.ReplacementChar || !unicode.IsGraphic(r)) {
		return -1
	}
	return r
}
