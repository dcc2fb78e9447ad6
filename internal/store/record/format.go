package record

import (
	"fmt"
	"time"
)

// FormatBytes rounds a measured size for people.
func FormatBytes[N int64 | uint64 | float64](n N) string {
	size, unit := float64(n), 0
	units := []string{"B", "KiB", "MiB", "GiB", "TiB"}
	for ; size >= 1024 && unit < len(units)-1; unit++ {
		size /= 1024
	}
	if size < 100 {
		return fmt.Sprintf("%.3g %s", size, units[unit])
	}
	return fmt.Sprintf("%.0f %s", size, units[unit])
}

// FormatDuration rounds a measured time for people.
func FormatDuration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		return d.Round(time.Second).String()
	case d >= time.Second:
		return d.Round(10 * time.Millisecond).String()
	}
	return d.Round(time.Millisecond).String()
}
