package versioned

import (
	"errors"
	"testing"
)

func TestOnlyALaterVersionIsNewer(t *testing.T) {
	for _, c := range []struct {
		text                   string
		reads, optional, newer bool
	}{
		{text: `{"version": 1, "size": 7}`, reads: true, optional: true},
		{text: `{"size": 7, "version": 2, "unknown": 1}`, reads: true, optional: true},
		{text: `{"size": 7}`, optional: true},
		{text: `{"size": 7, "version": 3}`, newer: true},
		{text: `{"size": "seven", "version": 3}`, newer: true},
		{text: `{"size": "seven", "version": 1}`},
		{text: `{"size": 7, "version": -1}`},
		{text: `{"version": 3`},
	} {
		check := func(decode func([]byte, int, any) error, reads bool) {
			var v struct{ Size int }
			err := decode([]byte(c.text), 2, &v)
			if (err == nil) != reads || (v.Size == 7) != reads || errors.Is(err, ErrNewer) != c.newer {
				t.Errorf("%s is read as %v, %v", c.text, v, err)
			}
		}
		check(Decode, c.reads)
		check(DecodeOptional, c.optional)
	}
}
