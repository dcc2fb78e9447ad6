package plan

import (
	"fmt"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// Day is the largest unit of a duration.
const Day = 24 * time.Hour

var (
	durationTerm  = regexp.MustCompile(`^` + decimal + ` ?([a-z]*) ?`)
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
		m := durationTerm.FindStringSubmatch(rest)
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
