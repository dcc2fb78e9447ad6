package e2b

import (
	"cmp"
	"context"
	"crypto/hmac"
	"net/http"
	"regexp"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

// The headers of requests that are for a sandbox, and not about one.
const (
	headerID           = "E2b-Sandbox-Id"
	headerPort         = "E2b-Sandbox-Port"
	headerAccessToken  = "X-Access-Token"
	headerTrafficToken = "E2b-Traffic-Access-Token"
)

// A target is a port of a sandbox. A signed URL names no sandbox.
type target struct{ id, port string }

var (
	envdPort   = strconv.Itoa(envd.Port)
	hostSyntax = regexp.MustCompile(`^([0-9]+)-([a-z0-9]+)(?:[.:]|$)`)
)

func targetOf(r *http.Request) (target, bool) {
	if m := hostSyntax.FindStringSubmatch(r.Host); m != nil && len(m[2]) == client.NameLength {
		return target{m[2], m[1]}, true
	}
	if id := r.Header.Get(headerID); id != "" {
		return target{id, cmp.Or(r.Header.Get(headerPort), envdPort)}, true
	}
	return target{port: envdPort}, r.URL.Path == "/files"
}

// serveTarget hands a request to its sandbox, which resumes if it is paused.
func (s *Server) serveTarget(w http.ResponseWriter, r *http.Request, to target) {
	err := s.forward(w, r, to)
	if err == nil {
		return
	}
	failure := *toAPIError(err)
	if failure.Status == http.StatusNotFound {
		failure.Status = http.StatusBadGateway // which is how the SDKs tell a sandbox from a file
	}
	envd.WriteError(w, r, failure.Status, failure.Message)
}

func (s *Server) forward(w http.ResponseWriter, r *http.Request, to target) error {
	port, err := strconv.ParseUint(to.port, 10, 16)
	if err != nil || port == 0 {
		return invalid("%s takes a number from 1 to 65535", headerPort)
	}
	key, id, err := s.admit(r, to.id, uint16(port))
	if err != nil {
		return err
	}
	if port == envd.Port && r.Method == http.MethodGet && r.URL.Path == "/health" {
		if err := s.checkRunning(r.Context(), key, id); err != nil {
			return err
		}
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	var (
		box   *sandbox
		guest interact.Client
	)
	err = s.useAwake(r.Context(), key, id, func(found *sandbox) (err error) {
		box = found
		guest, err = box.Guest(r.Context())
		return err
	})
	if err != nil {
		return err
	}
	if port == envd.Port {
		envd.Handler{Guest: guest, Env: box.Env, User: s.defaultUser(key, box), Dir: box.Dir, Unchecked: box.User != ""}.ServeHTTP(w, r)
		return nil
	}
	// An answer that begins would otherwise close the request's body under the proxy, which then drops that answer.
	_ = http.NewResponseController(w).EnableFullDuplex() // every real connection can
	defer r.Body.Close()
	s.portProxy(box, guest, uint16(port)).ServeHTTP(w, r)
	return nil
}

var errPaused = errorf(http.StatusBadGateway, "the sandbox is paused: connect to it to resume it")

// checkRunning wakes no sandbox, since one that is awake ends when its time is up.
func (s *Server) checkRunning(ctx context.Context, key *apikey.Key, id string) error {
	return s.use(ctx, key, id, func(box *sandbox) error {
		d, err := box.Describe(ctx)
		if err == nil && d.Status != control.Running {
			return errPaused
		}
		return err
	}, func(*savedSandbox) error { return errPaused })
}

// admit returns the key and the ID of the sandbox that a request may reach, and counts the request.
func (s *Server) admit(r *http.Request, id string, port uint16) (*apikey.Key, string, error) {
	key, found, err := s.authenticate(r, id, port == envd.Port)
	if err != nil {
		if owner, box := s.findPublic(id, port); box != nil {
			return owner, id, s.admitPublic(r.Context(), owner, box)
		}
		return nil, "", err
	}
	if !key.Allow() {
		return nil, "", errTooFast
	}
	return key, found, nil
}

// authenticate finds the key that a request's token or signature comes from, and the
// sandbox's ID. Anybody can make it try every key, so the cost of one try must not grow with the request.
func (s *Server) authenticate(r *http.Request, id string, forEnvd bool) (*apikey.Key, string, error) {
	access, traffic, signed := []byte(r.Header.Get(headerAccessToken)), []byte(r.Header.Get(headerTrafficToken)), envd.Signed(r)
	accepts := func(key *apikey.Key, id string) bool {
		token := accessToken(key, id)
		return hmac.Equal(access, []byte(token)) || forEnvd && signed(token) || !forEnvd && hmac.Equal(traffic, []byte(trafficToken(key, id)))
	}
	switch {
	case len(id) == client.NameLength:
		for _, key := range s.Keys {
			if accepts(key, id) {
				return key, id, nil
			}
		}
	case id != "": // no sandbox has such an ID
	case !s.signedURLs.Allow(): // every sandbox must be tried
		return nil, "", errorf(http.StatusTooManyRequests, "the server takes only %v requests a second for files of no named sandbox", s.signedURLs.Limit())
	default:
		for _, box := range s.index.filter(func(box *sandbox) bool { return s.accounts[box.owner] != nil }) {
			if key := s.accounts[box.owner].key; accepts(key, box.Name) {
				return key, box.Name, nil
			}
		}
		for _, key := range s.Keys {
			for _, box := range s.index.ended(key) {
				if accepts(key, box.Name) {
					return key, box.Name, nil
				}
			}
		}
	}
	if forEnvd && envd.HasExpired(r) {
		return nil, "", errorf(http.StatusUnauthorized, "signature is already expired") // in E2B's words
	}
	if forEnvd {
		return nil, "", errorf(http.StatusUnauthorized, "this needs the sandbox's access token in %s, or for a file a signature that has not expired", headerAccessToken)
	}
	return nil, "", errorf(http.StatusForbidden, "this needs the sandbox's traffic access token in %s", headerTrafficToken)
}
