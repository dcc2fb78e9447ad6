package usage

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
)

// An Outage says why a provider cannot serve any request for now.
type Outage string

// The outages.
const (
	NoOutage    Outage = ""
	OutOfCredit Outage = "out of credit"
	Down        Outage = "down"
)

// MaxError is as much of an error's body as [OutageOf] needs.
const MaxError = 16 << 10

// creditCodes are the codes and types of errors that mean no credit. The first two are Anthropic's,
// and the rest OpenAI's.
var creditCodes = []string{
	"billing_error", "enforced_spend_limit_reached",
	"insufficient_quota", "credit_balance_exhausted", "billing_hard_limit_reached", "billing_not_active",
	"organization_spend_limit_exceeded", "project_spend_limit_exceeded", "organization_usage_limit_exceeded",
}

// creditMessages begin the errors that mean the same, and have no code of their own. Only the start
// counts, because other errors quote the request.
var creditMessages = []string{
	"Your credit balance is too low", "You have reached your specified", // Anthropic, with 400
	"Key limit exceeded",                                                                         // OpenRouter, with 403
	"Your prepayment credits are depleted", "Your project has exceeded its monthly spending cap", // Gemini, with 429
}

// OutageOf judges a reply by its status and the start of its body. A limit on the rate is no outage.
func OutageOf(status int, body []byte) Outage {
	switch {
	case status == http.StatusPaymentRequired:
		return OutOfCredit
	case status >= http.StatusInternalServerError:
		return Down
	case status < http.StatusBadRequest:
		return NoOutage
	}
	e := ErrorIn(body)
	code, _ := e.Code.(string)
	isCode := func(known string) bool { return known == code || known == e.Type || known == e.Details.ErrorCode }
	if slices.ContainsFunc(creditCodes, isCode) || slices.ContainsFunc(creditMessages, func(start string) bool { return strings.HasPrefix(e.Message, start) }) {
		return OutOfCredit
	}
	return NoOutage
}

// A ProviderError is what providers put in the body of an error.
type ProviderError struct {
	Type, Message string
	Code          any // a number at some
	Details       struct {
		ErrorCode string `json:"error_code"`
	}
}

// ErrorIn returns the fields that a body has of an error. Gemini puts some errors in a list, and Bedrock has only a message.
func ErrorIn(body []byte) ProviderError {
	var reply struct {
		Error   ProviderError
		Message string
	}
	// A field of another type is skipped, and the rest is still read.
	_ = json.NewDecoder(bytes.NewReader(bytes.TrimLeft(body, "[ \t\r\n"))).Decode(&reply)
	reply.Error.Message = cmp.Or(reply.Error.Message, reply.Message)
	return reply.Error
}
