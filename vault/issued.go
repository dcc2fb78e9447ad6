package vault

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/keyring"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// A revocation is what it takes to revoke an exchanged token.
type revocation struct {
	Credential string    `json:"credential"`
	URL        string    `json:"url"`
	Expires    time.Time `json:"expires"`
	// Key names the token and the client's secret in the kernel's keyring.
	Key string `json:"key"`
	// ClientID is empty for GitHub, whose tokens revoke themselves.
	ClientID     string `json:"client_id,omitempty"`
	SecretInBody bool   `json:"secret_in_body,omitempty"`

	Token        string `json:"-"`
	ClientSecret string `json:"-"`
}

func (r revocation) request(ctx context.Context) (*http.Request, error) {
	if r.ClientID == "" {
		return newGitHubRequest(ctx, http.MethodDelete, r.URL, r.Token, nil)
	}
	form := url.Values{"token": {r.Token}, "token_type_hint": {"access_token"}}
	if r.SecretInBody {
		form.Set("client_id", r.ClientID)
		form.Set("client_secret", r.ClientSecret)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.URL, strings.NewReader(form.Encode()))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if !r.SecretInBody {
		req.SetBasicAuth(url.QueryEscape(r.ClientID), url.QueryEscape(r.ClientSecret)) // RFC 6749, section 2.3.1
	}
	return req, nil
}

func (r revocation) send(ctx context.Context, outbound Outbound) error {
	if r.Token == "" {
		return errors.New("it is not in the kernel's keyring")
	}
	return outbound.callIssuer(ctx, func(_ context.Context, client *http.Client) error {
		req, err := r.request(ctx)
		if err != nil {
			return err
		}
		res, err := client.Do(req)
		if err != nil {
			return issuerFailure(err)
		}
		defer res.Body.Close()
		if alreadyDead := r.ClientID == "" && res.StatusCode == http.StatusUnauthorized; res.StatusCode/100 != 2 && !alreadyDead {
			return issuerRefusal(res.StatusCode, "")
		}
		return nil
	})
}

// revokeTimeout leaves Vault most of the time that a task's end has for revoking.
const revokeTimeout = 10 * time.Second

// An issuedJournal lists what a broker's exchanges have left to do, in case its process is
// killed. Its file lies beside Vault's [journal], and like that has no secret.
type issuedJournal struct {
	Version  int          `json:"version"`
	Outbound Outbound     `json:"outbound"`
	Vault    Config       `json:"vault"`
	Tokens   []revocation `json:"tokens,omitempty"`
	// Holder is the name under which the broker locks Grants to refresh them.
	Holder string       `json:"holder"`
	Grants []grantStore `json:"grants,omitempty"`

	path   string // "" for a broker with no journal
	notify func(TokenEvent)
	mu     sync.Mutex
}

func issuedJournalPath(vaultJournal string) string {
	return strings.TrimSuffix(vaultJournal, ".json") + "-issued.json"
}

func newIssuedJournal(config Config, report func(TokenEvent)) *issuedJournal {
	j := &issuedJournal{Version: journalVersion, Outbound: config.Outbound, Vault: config.withCallersSettings(), Holder: rand.Text(), notify: report}
	if config.Journal != "" {
		j.path = issuedJournalPath(config.Journal)
	}
	return j
}

func (j *issuedJournal) report(credential, what string) {
	j.notify(TokenEvent{Credential: credential, What: what})
}

// update changes the journal. As with Vault's, a failure to write it must not stop the task.
func (j *issuedJournal) update(change func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change()
	switch {
	case j.path == "":
	case len(j.Tokens) == 0 && len(j.Grants) == 0:
		_ = os.Remove(j.path)
	default:
		_ = atomicfile.WriteJSON(j.path, j)
	}
}

// add notes a token. One that it replaces stays until it expires, since requests may be using that.
func (j *issuedJournal) add(r revocation) {
	r.Key = keyName(j.path) + ":" + rand.Text()
	j.update(func() {
		j.drop(func(old revocation) bool { return time.Now().After(old.Expires) })
		j.Tokens = append(j.Tokens, r)
	})
	if j.path != "" {
		secrets, _ := json.Marshal([2]string{r.Token, r.ClientSecret}) // they are strings
		_ = keyring.Store(r.Key, secrets)
	}
}

// drop forgets some tokens. The caller holds the lock.
func (j *issuedJournal) drop(which func(revocation) bool) {
	j.Tokens = slices.DeleteFunc(j.Tokens, func(r revocation) bool {
		if !which(r) {
			return false
		}
		_, _ = keyring.Take(r.Key) // there may be none
		return true
	})
}

// revoke ends a credential's tokens, or all for "". It keeps those that it could not, for another try.
func (j *issuedJournal) revoke(ctx context.Context, credential string) error {
	ctx, cancel := context.WithTimeout(ctx, revokeTimeout)
	defer cancel()
	j.mu.Lock()
	tokens := slices.Clone(j.Tokens)
	j.mu.Unlock()
	var errs []error
	for _, r := range slices.Backward(tokens) { // the newest has the longest to live
		if credential != "" && r.Credential != credential || time.Now().After(r.Expires) {
			continue
		}
		if err := r.send(ctx, j.Outbound); err != nil {
			errs = append(errs, fmt.Errorf("revoke the token of credential %q at %s, which is left to expire: %w", r.Credential, r.URL, err))
			continue
		}
		j.update(func() { j.drop(func(other revocation) bool { return other.Key == r.Key }) })
		j.report(r.Credential, "revoked its token at "+r.URL)
	}
	return errors.Join(errs...)
}

// discard removes the journal from the disk and the keyring.
func (j *issuedJournal) discard() {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range j.Tokens {
		_, _ = keyring.Take(r.Key) // there may be none
	}
	if j.path != "" {
		_ = os.Remove(j.path) // nor may there be this
	}
}

// endAbandonedExchanges does what [Broker.Close] would have done about the exchanges of a broker whose
// Vault journal is at path. That journal's token must not have been revoked yet.
func endAbandonedExchanges(ctx context.Context, path string, report func(TokenEvent)) error {
	j := &issuedJournal{path: issuedJournalPath(path), notify: report}
	data, err := os.ReadFile(j.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = versioned.Decode(data, journalVersion, j)
	}
	if err != nil {
		return fmt.Errorf("read which tokens to revoke: %w", err)
	}
	defer j.discard()

	var errs []error
	for _, store := range j.Grants {
		errs = append(errs, j.releaseAbandoned(ctx, store, path))
	}
	for i := range j.Tokens {
		var secrets [2]string
		if text, err := keyring.Read(j.Tokens[i].Key); err == nil {
			_ = json.Unmarshal(text, &secrets) // send says what it cannot do without them
		}
		j.Tokens[i].Token, j.Tokens[i].ClientSecret = secrets[0], secrets[1]
	}
	return errors.Join(append(errs, j.revoke(ctx, ""))...)
}

func (j *issuedJournal) releaseAbandoned(ctx context.Context, store grantStore, vaultJournal string) (err error) {
	if store.APIPath != "" {
		store.session, err = borrowSession(j.Vault, vaultJournal)
		if err != nil {
			return fmt.Errorf("check the refresh token in %s: %w", store, err)
		}
		defer store.session.disconnect()
	}
	return store.release(ctx, j.Holder, nil)
}

// borrowSession returns a session with the latest token of the Vault journal at path.
func borrowSession(config Config, path string) (*session, error) {
	var tokens []journalToken
	text, err := keyring.Read(keyName(path))
	if err != nil || json.Unmarshal(text, &tokens) != nil || len(tokens) == 0 {
		return nil, errors.New("the task's Vault token is not in the kernel's keyring")
	}
	client, err := newClient(config)
	if err != nil {
		return nil, err
	}
	client.SetToken(tokens[0].Value)
	return &session{client: client, lock: semaphore.NewWeighted(1)}, nil
}
