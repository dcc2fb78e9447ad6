package egress

import (
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var commonText = lazy.Regexp(`^(?:.{0,7}|[A-Za-z][a-z]{0,14}|[A-Z]{0,15}|[0-9]{0,15})$`)

// isCommon reports whether a reply may well hold text by chance: a few bytes, a word or a number.
func isCommon(text string) bool {
	return utf8.RuneCountInString(text) < 16 && commonText.MatchString(text)
}

// toMask returns what to mask in replies for a secret. Masking one such as "postgres" wherever
// it appears would corrupt them, and show the workload what it is. Such a secret is masked only
// as a part of the texts that it was sent in.
func toMask(secret string, sentIn ...string) []string {
	if !isCommon(secret) {
		return []string{secret}
	}
	return slices.DeleteFunc(sentIn, isCommon)
}

// headerEchoes returns the ways in which servers repeat a header.
func headerEchoes(name, value string) []string {
	if !isCommon(value) {
		return []string{value}
	}
	var echoes []string
	for _, separator := range []string{`: `, `":"`, `": "`, `":["`} {
		echoes = append(echoes, name+separator+value, strings.ToLower(name)+separator+value)
	}
	return echoes
}

// serveMasked records that the gateway has masked a secret in a reply.
func (h *gatewayHandler) serveMasked(ctx context.Context, target gateway.Target) (wire.None, error) {
	event, err := netEvent(target)
	if err != nil {
		return wire.None{}, err
	}
	_ = h.denials.Wait(ctx) // like denials, these count against no budget
	credential, _ := h.Plan.CredentialFor(target.Host, target.Port)
	for _, first := range h.Plan.Credentials {
		if credential.Name == "" && first.Fallback != nil && first.Fallback.To == target {
			credential.Name = first.Fallback.Credential
		}
	}
	event.Type, event.Credential, event.Reason = record.TypeMasked, credential.Name, "its reply had a secret, which was masked"
	h.sanitizeAndLog(event)
	return wire.None{}, nil
}
