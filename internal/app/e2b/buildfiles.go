package e2b

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The limits of one key's uploads.
const (
	maxUpload      = plan.GiB
	maxUploadSpace = 4 * plan.GiB
	maxUploads     = 1000
	// uploadLife is how long a URL is good for, a transfer may take, and an unused upload is kept.
	uploadLife = time.Hour
	// uploadGrace is how long an upload is safe from making room for another.
	uploadGrace = 10 * time.Minute
)

var filesHashSyntax = lazyRegexp(`^[0-9a-f]{64}$`)

// An upload is the archive for a COPY, in a file with no name. Its hash is only its key's label
// for it: the cache goes by what is in it.
type upload struct {
	hash   string
	size   int64
	file   *os.File // nil until it is whole
	users  int      // builds, or the request that is sending it
	usedAt time.Time
}

func (u *upload) tree() build.Tree {
	return build.Upload{SectionReader: io.NewSectionReader(u.file, 0, u.size)}
}

// An uploadList holds one key's uploads, oldest first.
type uploadList struct {
	mu  sync.Mutex
	all []*upload
}

// find returns the latest whole upload with a hash, or nil. The caller holds the lock.
func (l *uploadList) find(hash string) *upload {
	for _, u := range slices.Backward(l.all) {
		if u.hash == hash && u.file != nil {
			u.usedAt = time.Now()
			return u
		}
	}
	return nil
}

func (l *uploadList) has(hash string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.find(hash) != nil
}

// drop removes the uploads that have not been used for a time, and those that failed.
func (l *uploadList) drop(unusedFor time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = slices.DeleteFunc(l.all, func(u *upload) bool {
		unused := u.users == 0 && (u.file == nil || time.Since(u.usedAt) > unusedFor)
		if unused {
			u.file.Close() // which may be nil
		}
		return unused
	})
}

// reserve adds an upload that is about to be sent, if the key has room for it.
func (l *uploadList) reserve(u *upload) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	total := u.size
	for _, other := range l.all {
		total += other.size
	}
	if plan.Size(total) > maxUploadSpace || len(l.all) >= maxUploads {
		return false
	}
	l.all = append(l.all, u)
	return true
}

// receive keeps what r has, which must be of that size.
func (l *uploadList) receive(hash string, size int64, r io.Reader) error {
	u := &upload{hash: hash, size: size, users: 1}
	if !l.reserve(u) {
		l.drop(uploadGrace)
		if !l.reserve(u) {
			return errorf(http.StatusTooManyRequests, "this key may have %s of uploads for builds, in %d archives: try again in %s", maxUploadSpace, maxUploads, uploadGrace)
		}
	}
	file, err := build.TempFile()
	if err == nil {
		_, err = io.CopyN(file, r, size)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		file.Close() // which may be nil
		l.all = slices.DeleteFunc(l.all, func(other *upload) bool { return other == u })
		return fmt.Errorf("receive the archive: %w", err)
	}
	u.file, u.users, u.usedAt = file, 0, time.Now()
	return nil
}

// claim gives each COPY its upload, which stays until release is called.
func (l *uploadList) claim(steps []recipeStep) (release func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var claimed []*upload
	for i, step := range steps {
		if step.Type != "COPY" {
			continue
		}
		steps[i].files = l.find(step.FilesHash)
		if steps[i].files == nil {
			return nil, invalid("step %d: no archive with the filesHash %.64q has been uploaded to this server", i+1, step.FilesHash)
		}
		claimed = append(claimed, steps[i].files)
	}
	use := func(change int) {
		for _, u := range claimed {
			u.users, u.usedAt = u.users+change, time.Now()
		}
	}
	use(1)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		use(-1)
	}, nil
}

// signUpload authorises uploads under one hash, since the SDKs send no key with them.
func (s *Server) signUpload(key *apikey.Key, hash, expires string) string {
	mac := hmac.New(sha256.New, []byte(s.uploadSecret))
	fmt.Fprintf(mac, "%q %q %q", key.Name, hash, expires)
	return fmt.Sprintf("%x", mac.Sum(nil))
}

func (s *Server) offerUpload(c *call) error {
	hash, expires := c.PathValue("hash"), strconv.FormatInt(time.Now().Add(uploadLife).Unix(), 10)
	if !filesHashSyntax().MatchString(hash) {
		return invalid("a hash is 64 lower-case hexadecimal digits")
	}
	to := url.URL{Scheme: "http", Host: c.Host, Path: "/uploads/" + hash}
	if c.TLS != nil || c.Header.Get("X-Forwarded-Proto") == "https" {
		to.Scheme = "https"
	}
	to.RawQuery = url.Values{"key": {c.key.Name}, "expires": {expires}, "signature": {s.signUpload(c.key, hash, expires)}}.Encode()
	return c.reply(http.StatusCreated, map[string]any{"present": s.accounts[c.key.Name].uploads.has(hash), "url": to.String()})
}

func (s *Server) serveUpload(w http.ResponseWriter, r *http.Request) {
	c := &call{Request: r, w: w}
	if err := s.receiveUpload(c); err != nil {
		s.fail(c, err)
	}
}

func (s *Server) receiveUpload(c *call) error {
	query, hash := c.URL.Query(), c.PathValue("hash")
	a := cmp.Or(s.accounts[query.Get("key")], &account{key: new(apikey.Key)})
	expires, _ := strconv.ParseInt(query.Get("expires"), 10, 64) // zero has expired
	isSigned := hmac.Equal([]byte(query.Get("signature")), []byte(s.signUpload(a.key, hash, query.Get("expires"))))
	switch {
	case !isSigned || time.Now().Unix() > expires:
		return errorf(http.StatusUnauthorized, "the URL has expired, or is not one that this server gave")
	case !a.key.Allow():
		return errTooFast
	case c.ContentLength < 0:
		return errorf(http.StatusLengthRequired, "an upload needs a Content-Length")
	case plan.Size(c.ContentLength) > maxUpload:
		return errorf(http.StatusRequestEntityTooLarge, "the archive is larger than the limit of %s: split the COPY, or fetch the files in a RUN", maxUpload)
	}
	c.key = a.key
	_ = http.NewResponseController(c.w).SetReadDeadline(time.Now().Add(uploadLife)) // every real connection can
	if err := a.uploads.receive(hash, c.ContentLength, c.Body); err != nil {
		return err
	}
	return c.reply(http.StatusOK, nil)
}
