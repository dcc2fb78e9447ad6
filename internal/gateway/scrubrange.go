package gateway

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// rangeMargin is how much more is fetched on each side of a range. A secret that the range cuts
// is then seen whole, so it cannot be read a few bytes at a time.
const rangeMargin = 16 << 10

// A byteRange is the part of a body that a request asks for. A negative first counts from the end.
type byteRange struct{ first, last int64 }

var oneRange = lazy.Regexp(`^bytes=(?:(\d{1,18})-(\d{0,18})|(-[1-9]\d{0,17}))$`)

// widenRange adds the margins to the range of bytes that a GET asks for, and returns that range
// as it was. Several ranges become a request for the whole body, which any server may send for them.
func widenRange(r *http.Request) *byteRange {
	if r.Method != http.MethodGet {
		return nil
	}
	standardizeRange(r.Header)
	header := strings.ToLower(strings.Join(r.Header.Values("Range"), ","))
	if !strings.Contains(header, "bytes") {
		return nil
	}
	r.Header.Del("Range")
	match := oneRange().FindStringSubmatch(header)
	if match == nil {
		return nil
	}
	asked := byteRange{last: math.MaxInt64}
	asked.first, _ = strconv.ParseInt(match[1]+match[3], 10, 64) // they are digits
	wider := fmt.Sprintf("bytes=%d-", max(asked.first-rangeMargin, 0))
	switch {
	case asked.first < 0:
		wider = fmt.Sprintf("bytes=%d", asked.first-rangeMargin)
	case match[2] != "":
		asked.last, _ = strconv.ParseInt(match[2], 10, 64)
		wider += fmt.Sprint(asked.last + rangeMargin)
	}
	if asked.last < asked.first {
		return nil
	}
	r.Header.Set("Range", wider)
	r.Header.Set("Accept-Encoding", "identity") // a part of a compressed body cannot be decoded
	return &asked
}

// standardizeRange turns the headers that some servers take in place of Range into that, which they take too.
func standardizeRange(h http.Header) {
	for name, values := range h {
		switch foldHeaderName(name) {
		case "x-ms-range", "request-range":
			h["Range"] = values
			delete(h, name)
		case "x-ms-range-get-content-md5", "x-ms-range-get-content-crc64": // they would cover the margins, which may pass Azure's limit for them
			delete(h, name)
		}
	}
}

// isByteRange reports whether a reply has only some of a body's bytes, or answers a Range header.
// A server may have ways to ask for that which [widenRange] does not know.
func isByteRange(res *http.Response) bool {
	described := strings.ToLower(res.Header.Get("Content-Range") + res.Header.Get("Content-Type"))
	if res.StatusCode != http.StatusPartialContent || !strings.HasPrefix(described, "bytes") && !strings.Contains(described, "multipart/byteranges") {
		return false
	}
	r := res.Request
	isWhole := res.Header.Get("Content-Range") == fmt.Sprintf("bytes 0-%d/%d", res.ContentLength-1, res.ContentLength)
	// S3's parts end where the object's writer chose, and SDKs download by them.
	isS3Part := r.URL.Query().Has("partNumber") && strings.HasPrefix(r.Header.Get("Authorization"), "AWS4-")
	return r.Header["Range"] != nil || !isWhole && !isS3Part
}

var errUnscrubbableRange = errors.New("its reply was withheld, because it is a part of a body that could have a part of the credential; ask for all of it, or with a GET and one Range")

// narrow cuts the margins off a scrubbed reply.
func (asked byteRange) narrow(res *http.Response) error {
	var got byteRange
	var size int64
	if _, err := fmt.Sscanf(res.Header.Get("Content-Range"), "bytes %d-%d/%d", &got.first, &got.last, &size); err != nil {
		return errUnscrubbableRange
	}
	first, last := asked.first, min(asked.last, size-1)
	if first < 0 {
		first = max(size+first, 0)
	}
	if got.last < size-1 { // a server may send less than it is asked for
		last = min(last, got.last-rangeMargin)
	}
	switch {
	case first >= size:
		first, last = got.first, got.first-1
		res.StatusCode = http.StatusRequestedRangeNotSatisfiable
		res.Header.Set("Content-Range", fmt.Sprintf("bytes */%d", size))
	case last < first, got.first > max(first-rangeMargin, 0):
		return errUnscrubbableRange
	default:
		res.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, size))
	}
	if _, err := io.CopyN(io.Discard, res.Body, first-got.first); err != nil {
		return fmt.Errorf("read the reply: %w", err)
	}
	res.ContentLength = last - first + 1
	res.Header.Set("Content-Length", fmt.Sprint(res.ContentLength))
	res.Body = &narrowedBody{res.Body, res.ContentLength}
	maps.DeleteFunc(res.Header, func(name string, _ []string) bool { // these cover the margins too
		return name == "Content-Md5" || name == "Content-Digest" || name == "X-Ms-Content-Crc64" || strings.HasPrefix(name, "X-Amz-Checksum-")
	})
	return nil
}

// A narrowedBody ends before its last margin.
type narrowedBody struct {
	io.ReadCloser
	left int64
}

func (b *narrowedBody) Read(p []byte) (int, error) {
	if b.left == 0 {
		_, _ = io.CopyN(io.Discard, b.ReadCloser, 2*rangeMargin) // so that the connection can be used again
		return 0, io.EOF
	}
	n, err := b.ReadCloser.Read(p[:min(int64(len(p)), b.left)])
	b.left -= int64(n)
	return n, err
}
