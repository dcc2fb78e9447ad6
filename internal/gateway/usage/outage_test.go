package usage

import (
	"encoding/json"
	"reflect"
	"testing"
)

func TestOutageOf(t *testing.T) {
	for _, c := range []struct {
		status int
		body   string
		want   Outage
	}{
		{400, `{"type":"error","error":{"type":"invalid_request_error","message":"Your credit balance is too low to access the Anthropic API."}}`, OutOfCredit},
		{400, `{"error":{"message":"You have reached your specified workspace API usage limits."}}`, OutOfCredit},
		{429, `{"error":{"type":"rate_limit_error","details":{"error_code":"enforced_spend_limit_reached"}}}`, OutOfCredit},
		{429, `{"error":{"type":"insufficient_quota","param":null,"code":"credit_balance_exhausted"}}`, OutOfCredit},
		{400, `{"error":{"code":"billing_hard_limit_reached"}}`, OutOfCredit},
		{402, `<html>`, OutOfCredit},
		{403, `{"error":{"code":403,"message":"Key limit exceeded (total limit)."}}`, OutOfCredit},
		{429, `[{"error":{"code":429,"details":[{}],"message":"Your prepayment credits are depleted.","status":"RESOURCE_EXHAUSTED"}}]`, OutOfCredit},
		{529, `{"error":{"type":"overloaded_error"}}`, Down},
		{503, ``, Down},
		{429, `{"error":{"type":"rate_limit_error","code":"rate_limit_exceeded"}}`, NoOutage},
		{429, `{"error":{"code":429,"message":"You exceeded your current quota, please check your plan and billing details."}}`, NoOutage},
		{404, `{"error":{"message":"model: Your credit balance is too low insufficient_quota"}}`, NoOutage},
		{401, `{"error":"no"}`, NoOutage},
		{200, `{"error":{"type":"insufficient_quota"}}`, NoOutage},
	} {
		if got := OutageOf(c.status, []byte(c.body)); got != c.want {
			t.Errorf("%d %s: got %q, want %q", c.status, c.body, got, c.want)
		}
	}
}

func TestWithModel(t *testing.T) {
	for path, want := range map[string]string{
		"/v1beta/models/old:generateContent": "/v1beta/models/a%2Fb:generateContent", "/model/arn%2Fold/converse": "/model/a%2Fb/converse", "/v1/messages": "/v1/messages",
	} {
		if got := WithModel(path, "a/b"); got != want {
			t.Errorf("%s became %s, want %s", path, got, want)
		}
	}
}

func FuzzOutageOf(f *testing.F) {
	f.Add(429, []byte(`[{"error":{"code":"insufficient_quota","details":[]}}]`))
	f.Fuzz(func(t *testing.T, status int, body []byte) {
		if status < 400 && OutageOf(status, body) != NoOutage || status >= 400 && OutageOf(status, body) == Down != (status >= 500) {
			t.Errorf("%d %q is %q", status, body, OutageOf(status, body))
		}
	})
}

func FuzzRename(f *testing.F) {
	f.Add([]byte(`{"a": {"model": "x"}, "model" : "b\/c", "d": ["model"]}`), uint(25))
	f.Add([]byte(`{"model": "x", "model": 1}`), uint(0))
	f.Fuzz(func(t *testing.T, body []byte, split uint) {
		r := NewRequest(Endpoint{})
		split %= uint(len(body) + 1)
		_, _ = r.Write(body[:split])
		_, _ = r.Write(body[split:])
		edit := r.Rename("new")
		edited := string(body[:edit.At]) + edit.Text + string(body[edit.At+edit.Length:])
		var want, got map[string]any
		if json.Unmarshal(body, &want) != nil || !r.Readable() {
			return
		}
		if err := json.Unmarshal([]byte(edited), &got); err != nil {
			t.Fatalf("%s became %s: %v", body, edited, err)
		}
		if name, ok := want["model"].(string); ok && name == r.Model && name != "" && edit.Length > 0 {
			want["model"] = "new"
			if !reflect.DeepEqual(got, want) {
				t.Errorf("%s became %s", body, edited)
			}
		}
	})
}
