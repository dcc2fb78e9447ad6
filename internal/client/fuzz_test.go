package client

import (
	"maps"
	"testing"
)

func FuzzLabels(f *testing.F) {
	f.Add("a=b&c=%zz&=x;d", "name", "${a} &=\xff")
	f.Fuzz(func(t *testing.T, stored, name, value string) {
		labels := decodeLabels(stored)
		if name != "" {
			labels[name] = value
		}
		if got := decodeLabels(encodeLabels(labels)); !maps.Equal(got, labels) {
			t.Errorf("%q became %q", labels, got)
		}
	})
}
