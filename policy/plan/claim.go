package plan

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

const (
	// VoucherVariable is the variable of a Nomad task that holds a voucher. The workload does not get it.
	VoucherVariable = "PADDOCK_BATCH_VOUCHER"
	// voucherLifetime leaves time for a job to start, and for clocks to differ.
	voucherLifetime = time.Hour
)

// A BatchClaim is the right to draw on a batch's budget. A batch's ID is no secret, so its account
// is named by a key that only the claim's Secret gives. The zero value is no budget.
type BatchClaim struct {
	ID              string
	MaxTokens, Used int
	Secret          string
}

func (c BatchClaim) key() ed25519.PrivateKey {
	seed := sha256.Sum256([]byte(c.Secret))
	return ed25519.NewKeyFromSeed(seed[:])
}

// Budget returns the budget that the claim is to.
func (c BatchClaim) Budget() BatchBudget {
	if c.MaxTokens == 0 {
		return BatchBudget{}
	}
	budget := BatchBudget{ID: c.ID, MaxTokens: c.MaxTokens, Used: c.Used}
	if c.Secret != "" {
		public, _ := c.key().Public().(ed25519.PublicKey)
		budget.Key = base64.RawURLEncoding.EncodeToString(public)
	}
	return budget
}

// A voucher lets one job draw on a batch's budget. Those who can read the job learn nothing that serves another.
type voucher struct {
	Budget    BatchBudget `json:"budget"`
	Namespace string      `json:"namespace"`
	Job       string      `json:"job"`
	Until     time.Time   `json:"until"`
}

// Voucher returns the value of [VoucherVariable] for a job that is submitted now.
func (c BatchClaim) Voucher(namespace, job string, now time.Time) string {
	text, _ := json.Marshal(voucher{c.Budget(), namespace, job, now.Add(voucherLifetime)}) // plain data
	return base64.RawURLEncoding.EncodeToString(append(ed25519.Sign(c.key(), text), text...))
}

// RedeemVoucher returns the budget of a voucher, if its batch made it for this job.
func RedeemVoucher(encoded, namespace, job string, now time.Time) (BatchBudget, error) {
	errForged := errors.New("no batch has signed it")
	data, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil || len(data) < ed25519.SignatureSize {
		return BatchBudget{}, errForged
	}
	signature, text := data[:ed25519.SignatureSize], data[ed25519.SignatureSize:]
	var v voucher
	if err := json.Unmarshal(text, &v); err != nil {
		return BatchBudget{}, errForged
	}
	public, err := base64.RawURLEncoding.DecodeString(v.Budget.Key)
	switch {
	case err != nil || len(public) != ed25519.PublicKeySize || !ed25519.Verify(public, text, signature):
		return BatchBudget{}, errForged
	case v.Namespace != namespace || v.Job != job:
		return BatchBudget{}, errors.New("its batch made it for another job")
	case now.After(v.Until):
		return BatchBudget{}, fmt.Errorf("it expired at %s, by this node's clock", v.Until.UTC().Format(time.RFC3339))
	}
	return v.Budget, nil
}

// Account returns the name of the batch's account in a ledger. No ID gives the name that a key does.
func (b BatchBudget) Account() string {
	if b.Key != "" {
		return "keyed batch " + b.Key
	}
	return "batch " + b.ID
}
