package audit

import (
	"testing"
	"time"
)

func TestSilence(t *testing.T) {
	const never = 100_000
	for name, c := range map[string]struct {
		cpus       float64
		heardEvery int // ticks
		stoppedAt  int
	}{
		"busy and silent":            {1, never, 15},
		"many CPUs and silent":       {64, never, 15},
		"throttled and silent":       {0.01, never, 1500},
		"busy and heard":             {64, 4, never},
		"throttled and rarely heard": {0.01, 600, never},
		"frozen":                     {0, never, never},
	} {
		var quiet silence
		tick := 1
		for ; tick < never; tick++ {
			quiet.tick(tick%c.heardEvery == 0, time.Duration(tick)*time.Duration(c.cpus*float64(silenceTick)))
			if quiet.length >= maxSilence {
				break
			}
		}
		if tick != c.stoppedAt {
			t.Errorf("%s: stopped at tick %d, want %d", name, tick, c.stoppedAt)
		}
	}
}
