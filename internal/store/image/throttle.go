package image

import (
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"
)

const (
	// maxWait is how long one request may wait in all because of Retry-After.
	maxWait = time.Minute
	// maxRetryAfter is how long one Retry-After can keep pulls from asking.
	maxRetryAfter = 10 * time.Minute
)

var errThrottled = errors.New("the registry asks for a pause")

// A throttle honours Retry-After for all the pulls of a repository, in any process.
type throttle struct {
	next     http.RoundTripper
	pull     *pull
	pauseKey string        // the key of the pause in force
	maxWait  time.Duration // how long a request may wait
}

// A pause is a time in which a registry wants no requests.
type pause struct {
	Status int
	Until  time.Time
}

func (t throttle) RoundTrip(req *http.Request) (*http.Response, error) {
	var current pause
	if !t.pull.readHint(t.pauseKey, &current) || time.Until(current.Until) > maxRetryAfter { // as when the clock was set back
		current = pause{}
	}
	deadline := time.Now().Add(t.maxWait)
	for {
		if wait := time.Until(current.Until); wait > 0 {
			reason := fmt.Errorf("%w of %s (%d %s)", errThrottled, wait.Round(time.Second), current.Status, http.StatusText(current.Status))
			if wait > t.maxWait || current.Until.After(deadline.Add(time.Second)) {
				return nil, reason
			}
			t.pull.meter.reportReason(Notice, fmt.Errorf("waiting, since %w", reason))
			select {
			case <-req.Context().Done():
				return nil, req.Context().Err()
			case <-time.After(wait):
			}
		}
		resp, err := t.next.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		wait, ok := retryAfter(resp, time.Now())
		if !ok {
			return resp, nil
		}
		resp.Body.Close()
		current = pause{resp.StatusCode, time.Now().Add(wait)}
		t.pull.writeHint(t.pauseKey, current)
		if req.GetBody != nil { // a request for a token may be a POST
			req = req.Clone(req.Context())
			req.Body, err = req.GetBody()
			if err != nil {
				return nil, err
			}
		}
	}
}

// retryAfter returns the wait that a 429 or 5xx asks for, from a second to maxRetryAfter.
// A date is measured from the reply's own, since the two clocks may differ.
func retryAfter(resp *http.Response, now time.Time) (time.Duration, bool) {
	if resp.StatusCode != http.StatusTooManyRequests && resp.StatusCode < http.StatusInternalServerError {
		return 0, false
	}
	value := resp.Header.Get("Retry-After")
	seconds, err := strconv.ParseUint(value, 10, 32)
	wait := time.Duration(seconds) * time.Second
	if errors.Is(err, strconv.ErrSyntax) {
		until, err := http.ParseTime(value)
		if err != nil {
			return 0, false
		}
		if sent, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
			now = sent
		}
		wait = until.Sub(now)
	}
	return min(max(wait, time.Second), maxRetryAfter), true
}
