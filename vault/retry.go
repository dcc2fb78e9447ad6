package vault

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/hashicorp/vault/api"
)

// StartTimeout is how long [Open] retries failures that may pass, such as those
// of a leader election.
const StartTimeout = time.Minute

// An outage is a failure that may pass.
type outage struct {
	error
	// uncertain is set if Vault may have carried out the request, and its reply was lost.
	uncertain bool
}

func (o outage) Unwrap() error { return o.error }

// IsOutage reports whether err is a failure of Vault that may pass, and not its refusal.
func IsOutage(err error) bool {
	_, ok := errors.AsType[outage](err)
	return ok
}

// statusError returns the error for a status, which a proxy may have given in Vault's place.
func statusError(status int, text string, fromVault bool) error {
	err := responseError{status, text}
	switch {
	case status == http.StatusTooManyRequests, status == http.StatusPreconditionFailed:
		return outage{error: err}
	case status >= http.StatusInternalServerError:
		return outage{error: err, uncertain: !fromVault}
	}
	return err
}

// connectionError returns the error for a connection that failed with cause, which text
// describes. Wrong TLS settings are permanent. A name that does not resolve is an outage:
// service discovery has no address for the active node during an election.
func connectionError(cause error, text string) error {
	err := fmt.Errorf("cannot reach Vault: %s", text)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](cause)
	_, notTLS := errors.AsType[tls.RecordHeaderError](cause)
	var operation string
	if failed, ok := errors.AsType[*net.OpError](cause); ok {
		operation = failed.Op
	}
	const tlsAlert = "remote error"
	if untrusted || notTLS || operation == tlsAlert || errors.Is(cause, http.ErrSchemeMismatch) {
		return err
	}
	return outage{error: err, uncertain: operation != "dial"}
}

// retry repeats attempt until it succeeds, fails with anything but an outage, or has
// been tried for timeout. It calls waiting, unless that is nil, with the first outage.
func retry(ctx context.Context, timeout time.Duration, waiting func(error), attempt func() error) error {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(200*time.Millisecond), backoff.WithMaxInterval(3*time.Second), backoff.WithMaxElapsedTime(timeout))
	err := backoff.RetryNotify(func() error {
		err := attempt()
		if err != nil && !IsOutage(err) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(pauses, ctx), func(err error, _ time.Duration) {
		if waiting != nil {
			waiting(err)
			waiting = nil
		}
	})
	if IsOutage(err) {
		return fmt.Errorf("waited %s for Vault: %w", timeout, err)
	}
	return err
}

type issuingKey struct{}

// withIssuing returns the context for a request that makes a token or a lease. Such a request
// is never abandoned, nor repeated by the client: either could make one that we never hear of.
func withIssuing(ctx context.Context) context.Context {
	return context.WithValue(context.WithoutCancel(ctx), issuingKey{}, true)
}

// checkRetry is the client's policy for its own quick retries.
func checkRetry(ctx context.Context, reply *http.Response, err error) (bool, error) {
	if ctx.Value(issuingKey{}) != nil {
		return false, nil
	}
	return api.DefaultRetryPolicy(ctx, reply, err)
}
