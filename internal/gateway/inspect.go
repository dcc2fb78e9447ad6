package gateway

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxPreview is how much of a body an approver is shown.
	maxPreview = 16 << 10
	// maxSigned bounds a body that is held within the gateway's own share of memory, as for its hash.
	maxSigned = 4 << 20
	// maxHeld is for all the bodies that are held at one time. Other requests wait.
	maxHeld = maxSigned + 1<<20
)

// inspect adds to req what the supervisor needs to know for this credential.
func (x *exchange) inspect(r *http.Request, c plan.Credential, req *proto.Request) error {
	injection, _ := c.InjectionFor(x.target)
	_, marked := c.ApprovalFor(req.Methods(), req.Path)
	if marked || injection.AWS || injection.Query != "" {
		req.Query = r.URL.RawQuery
	}
	if injection.AWS {
		aws, err := x.describeForAWS(r)
		if err != nil {
			return err
		}
		req.AWS = aws
	}
	if c.Metered {
		if err := x.describeForModel(r, c, req); err != nil {
			return err
		}
	}
	if c.ChecksQuickActions(x.target.Host, req.Methods(), req.Path) {
		if err := x.refuseQuickActions(r, c); err != nil {
			return err
		}
	}
	if c.ChecksPush(req.Path) {
		push, err := x.readPush(r)
		if err != nil {
			return err
		}
		x.push, req.Push = push, &proto.Push{Refs: push.Refs, Options: push.Options}
	}
	if c.ChecksGraphQL(req.Path) && r.Method == http.MethodPost {
		graphQL, err := x.readGraphQL(r)
		if err != nil {
			return err
		}
		req.GraphQL = graphQL
	}
	if marked {
		head, err := x.peek(r, maxPreview)
		if err != nil {
			return err
		}
		req.Body, req.Partial = head[:min(len(head), maxPreview)], len(head) > maxPreview
	}
	return nil
}

// peek returns r's body, or its first limit+1 bytes if it is longer than limit.
// The upstream still gets it all. Only a request's first call reads, so the
// one with the largest limit must come first.
func (x *exchange) peek(r *http.Request, limit int64) ([]byte, error) {
	if x.head != nil || r.ContentLength == 0 {
		return x.head, nil
	}
	if r.ContentLength > 0 {
		limit = min(limit, r.ContentLength)
	}
	if err := x.bodyMemory.Acquire(r.Context(), limit+1); err != nil {
		return nil, err
	}
	return x.hold(r, limit, func() { x.bodyMemory.Release(limit + 1) })
}

// hold reads up to limit+1 bytes of r's body, in place of any that are held already.
// It arranges for release to be called once they are sent, or will not be.
func (x *exchange) hold(r *http.Request, limit int64, release func()) ([]byte, error) {
	defer x.release() // the earlier ones have been copied by then
	x.release = sync.OnceFunc(release)

	head := make([]byte, limit+1)
	n := 0
	var err error
	for n < len(head) && err == nil {
		var more int
		more, err = r.Body.Read(head[n:])
		n += more
	}
	if err != nil && err != io.EOF {
		return nil, fmt.Errorf("read the request's body: %w", err)
	}
	x.head = head[:n]
	r.Body = &heldBody{head: x.head, ReadCloser: r.Body, sent: x.release}
	return x.head, nil
}

// A heldBody frees its buffered start as soon as that is sent, since a reply may take minutes.
type heldBody struct {
	head []byte
	io.ReadCloser
	sent func()
}

func (b *heldBody) Read(p []byte) (int, error) {
	if len(b.head) == 0 {
		return b.ReadCloser.Read(p)
	}
	n := copy(p, b.head)
	b.head = b.head[n:]
	if len(b.head) == 0 {
		b.head = nil
		b.sent()
	}
	return n, nil
}

// describeForAWS finds out what the supervisor must sign, from the signature that the
// workload's SDK made with the placeholder.
func (x *exchange) describeForAWS(r *http.Request) (*proto.AWSRequest, error) {
	parts := map[string]string{}
	fields, ok := strings.CutPrefix(r.Header.Get("Authorization"), "AWS4-HMAC-SHA256 ")
	for field := range strings.SplitSeq(fields, ",") {
		name, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		parts[name] = value
	}
	scope := strings.Split(parts["Credential"], "/") // key, date, region, service, aws4_request
	if !ok || len(scope) != 5 {
		return nil, x.deny(r.Context(), x.target, plan.DenyUninspectable, "this host takes AWS Signature Version 4, and the request names no region and service; "+
			"sign it in its Authorization header with any key, as an AWS SDK or curl --aws-sigv4 does")
	}
	aws := &proto.AWSRequest{Region: scope[2], Service: scope[3], Header: http.Header{}, PayloadHash: r.Header.Get("X-Amz-Content-Sha256")}
	askForPlainReply(r.Header) // now, since what it changes may be signed
	for name := range strings.SplitSeq(parts["SignedHeaders"], ";") {
		name = http.CanonicalHeaderKey(name)
		if r.Header[name] != nil {
			aws.Header[name] = r.Header[name]
		}
	}

	if strings.HasPrefix(aws.PayloadHash, "STREAMING-AWS4") {
		return nil, x.deny(r.Context(), x.target, plan.DenyUninspectable, "each chunk of this upload is signed, and cannot be signed again; turn off chunked encoding or payload signing in the SDK")
	}
	if aws.PayloadHash == "" {
		body, err := x.peek(r, maxSigned)
		if err != nil {
			return nil, err
		}
		if len(body) > maxSigned {
			return nil, x.deny(r.Context(), x.target, plan.DenyUninspectable, "a body over %s cannot be held to be signed; send its hash in X-Amz-Content-Sha256", plan.Size(maxSigned))
		}
		aws.PayloadHash = fmt.Sprintf("%x", sha256.Sum256(body))
	}
	return aws, nil
}
