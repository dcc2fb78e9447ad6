package plan

import (
	"bytes"
	"encoding/base64"
	"strings"
	"testing"
	"time"
)

func TestOnlyABatchReachesItsAccount(t *testing.T) {
	now, claim := time.Now(), BatchClaim{ID: "id", MaxTokens: 100, Used: 7, Secret: "secret"}
	budget, signed := claim.Budget(), claim.Voucher("ns", "job", now)
	if got, err := RedeemVoucher(signed, "ns", "job", now); got != budget || err != nil {
		t.Fatalf("its own job got %+v, %v", got, err)
	}
	edited := func(from, to string) string {
		data, _ := base64.RawURLEncoding.DecodeString(signed)
		return base64.RawURLEncoding.EncodeToString(bytes.Replace(data, []byte(from), []byte(to), 1))
	}
	for _, c := range []struct {
		voucher, namespace, job string
		after                   time.Duration
		want                    string
	}{
		{signed, "ns", "other", 0, "another job"},
		{signed, "other", "job", 0, "another job"},
		{signed, "ns", "job", 2 * voucherLifetime, "expired"},
		{edited(`:"job"`, `:"other"`), "ns", "other", 0, "signed"},
		{edited(`"used":7`, `"used":999`), "ns", "job", 0, "signed"},
		{edited(budget.Key, ""), "ns", "job", 0, "signed"},
		{signed[:20], "ns", "job", 0, "signed"},
	} {
		if _, err := RedeemVoucher(c.voucher, c.namespace, c.job, now.Add(c.after)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
	// A worker takes any claim, so what a job shows must be of no use in one.
	for _, other := range []BatchClaim{{ID: "id"}, {ID: budget.Key}, {ID: budget.Account()}, {ID: "id", Secret: budget.Key}} {
		other.MaxTokens = 1
		if other.Budget().Account() == budget.Account() {
			t.Errorf("%+v reaches the batch's account", other)
		}
	}
}
