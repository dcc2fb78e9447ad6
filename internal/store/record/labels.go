package record

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/store/record/redact"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// MetaPrefix starts the labels that come from a job's meta. Its author chooses those, and with
// the prefix none can pass for a label of a node's or a server's.
const MetaPrefix = "meta."

const (
	maxMetaLabels = 64
	// maxMetaText bounds a key and a value. A longer one is more likely a prompt than a label.
	maxMetaText = 256
)

// MetaLabel returns the name of the label for a key of a job's meta. Nomad tells a driver of
// meta only in variables, in whose names it changes the case and the punctuation.
func MetaLabel(key string) string {
	return MetaPrefix + strings.Map(func(r rune) rune {
		if r <= unicode.MaxASCII && (r == '.' || unicode.IsLetter(r) || unicode.IsDigit(r)) {
			return unicode.ToLower(r)
		}
		return '_'
	}, key)
}

// MetaLabels returns the labels for a job's meta. It leaves out Paddock's own keys, and values that
// are empty, long, not one line of text, or like a secret.
func MetaLabels(meta map[string]string) map[string]string {
	labels := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(meta)) { // of two that differ in case, the lower wins
		name, value := MetaLabel(key), meta[key]
		_, isKnown := labels[name]
		if (isKnown || len(labels) < maxMetaLabels) && !strings.HasPrefix(name, MetaPrefix+"paddock_") && isLabel(key, value) {
			labels[name] = value
		}
	}
	return labels
}

func isLabel(key, value string) bool {
	if key == "" || value == "" || max(len(key), len(value)) > maxMetaText || printable.String(value) != value {
		return false
	}
	assignment := []string{"env", key + "=" + value}
	return slices.Equal(redact.Args(assignment), assignment)
}

// TrialPrefix starts the labels that a batch's user gives its trials.
const TrialPrefix = "batch.label."

// Label returns the value of the label that a person means by a name. That may leave out
// [MetaPrefix] or [TrialPrefix], unless it is one of Paddock's own.
func Label(labels map[string]string, name string) string {
	switch family, key, _ := strings.Cut(name, "."); {
	case key != "" && family+"." == MetaPrefix:
		return labels[MetaLabel(key)]
	case key != "" && slices.Contains([]string{"nomad", "paddock", "serve", "batch"}, family):
		return labels[name]
	}
	return cmp.Or(labels[name], labels[TrialPrefix+name], labels[MetaLabel(name)])
}
