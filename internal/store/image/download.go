package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"
)

const (
	// maxAttempts is how many attempts in a row may bring a download no further.
	maxAttempts = 3
	retryPause  = 250 * time.Millisecond
)

// download completes the copy of b at path, which another pull may have begun, and
// returns it. It resumes a broken transfer for as long as that gets it further.
func (r *registry) download(ctx context.Context, b *blob, path string) (io.ReadCloser, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	var furthest int64
	for failures := 0; ; {
		err = r.resume(ctx, b, f)
		if err == nil {
			break
		}
		if reached, _ := f.Seek(0, io.SeekEnd); reached > furthest {
			furthest, failures = reached, 0
		}
		failures++
		if failures == maxAttempts || !Unavailable(err) || errors.Is(err, errThrottled) {
			break
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(failures) * retryPause):
		}
	}
	if err == nil {
		_, err = f.Seek(0, io.SeekStart)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// resume appends to f what it lacks of b.
func (r *registry) resume(ctx context.Context, b *blob, f *os.File) error {
	have, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if have >= b.size {
		return b.confirm(ctx)
	}
	resp, err := r.request(ctx, http.MethodGet, "blobs/"+b.digest.String(), have)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusPartialContent { // the registry sends it all again
		have, err = f.Seek(0, io.SeekStart)
		if err != nil {
			return err
		}
	}
	body := newDigestReader(ctx, resp.Body, func(n int64) { r.pull.meter.advance(b, have+n) })
	n, err := io.CopyN(f, body, b.size-have)
	if err != nil {
		return fmt.Errorf("download ended after %d of %d bytes: %w", have+n, b.size, err)
	}
	return nil
}
