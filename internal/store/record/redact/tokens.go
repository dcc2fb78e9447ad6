package redact

import "strings"

// prefixes are what issuers start their keys with. Longer ones come first.
var prefixes = []string{
	"sk-ant-", "sk-proj-", "sk-or-", "sk-", "gsk_", "xai-", "hf_", "r8_", "AIza", "ya29.", // models and Google
	"github_pat_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "glpat-", // forges
	"npm_", "pypi-", "dckr_pat_", // registries
	"hvs.", "hvb.", "hvr.", // Vault
	"xoxb-", "xoxp-", "xoxa-", "xapp-", "sk_live_", "sk_test_", "rk_live_", "whsec_", "dop_v1_",
}

// minRandom is the shortest run of letters and digits that passes for random.
const minRandom = 16

// tokens removes all but the prefix of each key that has a known one.
func tokens(s string) string {
	var b strings.Builder
	done := 0
	for i := 0; i+minRandom < len(s); {
		prefix := prefixAt(s[i:])
		start := i + len(prefix)
		end := start
		for end < len(s) && isKeyByte(s[end]) {
			end++
		}
		if prefix != "" && looksRandom(s[start:end]) {
			b.WriteString(s[done:start] + Mark)
			done = end
		}
		i = end + 1
	}
	return b.String() + s[done:]
}

func prefixAt(s string) string {
	for _, prefix := range prefixes {
		if s[0] == prefix[0] && strings.HasPrefix(s, prefix) {
			return prefix
		}
	}
	return ""
}

func isKeyByte(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '-' || c == '_'
}

// looksRandom tells a key from a name such as npm_config_global_prefix: it mixes
// cases, or has a long run with a digit.
func looksRandom(s string) bool {
	if len(s) < minRandom {
		return false
	}
	if s != strings.ToLower(s) && s != strings.ToUpper(s) {
		return true
	}
	for run := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == '-' || r == '_' }) {
		if len(run) >= minRandom && strings.ContainsAny(run, "0123456789") {
			return true
		}
	}
	return false
}
