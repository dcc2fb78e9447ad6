package plan

import (
	"fmt"
	"math"
	"math/big"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// A Size is a number of bytes.
type Size int64

// Binary units of Size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

var (
	sizeSyntax = lazy.Regexp(`^` + decimal + `\s*(b|bytes?|([kmgt])i?b?)?$`)
	sizeUnits  = map[string]Size{"": 1, "k": KiB, "m": MiB, "g": GiB, "t": TiB}
)

// decimal captures an unsigned number with an optional fraction.
const decimal = `(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})`

// ParseSize reads a size such as 2G, 2GB, 2GiB or "1.5 gib". As in Docker,
// every unit is a power of 1024. A number other than 0 needs its unit.
func ParseSize(s string) (Size, error) {
	m := sizeSyntax().FindStringSubmatch(foldQuantity(s))
	if m == nil {
		return 0, fmt.Errorf("%s is not a size: write a number and a unit, such as 512MiB or 1.5GiB", message.Quote(s))
	}
	n, ok := scale(m[1], int64(sizeUnits[m[3]]))
	switch {
	case m[2] == "" && m[1] != "0":
		return 0, fmt.Errorf("%s has no unit: write %[2]sMiB, %[2]sGiB or %[2]sB", message.Quote(s), m[1])
	case !ok:
		return 0, fmt.Errorf("%s is too large a size", message.Quote(s))
	}
	return Size(n), nil
}

// String uses the largest unit that fits, rounded to two decimals: 1.5GiB.
func (s Size) String() string {
	if s == Unlimited {
		return "unlimited"
	}
	for i, unit := range []Size{TiB, GiB, MiB, KiB} {
		if s >= unit {
			n := strconv.FormatFloat(float64(s)/float64(unit), 'f', 2, 64)
			return strings.TrimSuffix(strings.TrimRight(n, "0"), ".") + "TGMK"[i:i+1] + "iB"
		}
	}
	return fmt.Sprintf("%dB", int64(s))
}

// foldQuantity lowers the case and turns every run of Unicode space into one space.
func foldQuantity(s string) string {
	return strings.ToLower(strings.Join(strings.Fields(s), " "))
}

// scale multiplies a decimal by a unit exactly, and reports whether that fits.
func scale(number string, unit int64) (int64, bool) {
	r, ok := new(big.Rat).SetString(number)
	if !ok {
		return 0, false
	}
	r.Mul(r, new(big.Rat).SetInt64(unit))
	n := new(big.Int).Quo(r.Num(), r.Denom())
	return n.Int64(), n.IsInt64()
}

// Day is the largest unit of a duration.
const Day = 24 * time.Hour

var (
	durationTerm  = lazy.Regexp(`^` + decimal + ` ?([a-z]*) ?`)
	durationUnits = map[string]time.Duration{
		"ms": time.Millisecond,
		"s":  time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
		"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
		"d": Day, "day": Day, "days": Day,
	}
)

// ParseDuration reads a duration such as 90s, 1h30m, 1d or "5 minutes". A
// number other than 0 needs its unit.
func ParseDuration(s string) (time.Duration, error) {
	rest := foldQuantity(s)
	if rest == "0" {
		return 0, nil
	}
	var total time.Duration
	for {
		m := durationTerm().FindStringSubmatch(rest)
		if m != nil && m[2] == "" && m[0] == rest {
			return 0, fmt.Errorf("%s has a number with no unit: write %[2]ss, %[2]sm or %[2]sh", message.Quote(s), m[1])
		}
		if m == nil || durationUnits[m[2]] == 0 {
			return 0, fmt.Errorf("%s is not a duration: write numbers with ms, s, m, h or d, such as 90s or 1h30m", message.Quote(s))
		}
		n, ok := scale(m[1], int64(durationUnits[m[2]]))
		if !ok || n > math.MaxInt64-int64(total) {
			return 0, fmt.Errorf("%s is too long a duration", message.Quote(s))
		}
		total += time.Duration(n)
		rest = rest[len(m[0]):]
		if rest == "" {
			return total, nil
		}
	}
}

// FormatDuration writes 4h where the time package writes 4h0m0s.
func FormatDuration(d time.Duration) string {
	s := strings.Replace(d.String(), "m0s", "m", 1)
	return strings.Replace(s, "h0m", "h", 1)
}

// ParseTimeout is like [ParseDuration], and reads "none" as [NoTimeout].
func ParseTimeout(s string) (time.Duration, error) {
	if foldQuantity(s) == "none" {
		return NoTimeout, nil
	}
	return ParseDuration(s)
}

// FormatTimeout undoes [ParseTimeout].
func FormatTimeout(d time.Duration) string {
	if d == NoTimeout {
		return "none"
	}
	return FormatDuration(d)
}
