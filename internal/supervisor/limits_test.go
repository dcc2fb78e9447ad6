package supervisor

import (
	"testing"
	"time"
)

func TestSamplesAreFewHoweverLongTheRun(t *testing.T) {
	const year = 365 * 24 * time.Hour
	for length, most := range map[time.Duration]int{time.Hour: 255, year: 625, 250 * year: 850} {
		samples := 0
		for age := time.Duration(0); age < length; age += sampleAfter(age) {
			samples++
		}
		if samples > most || samples < most*9/10 {
			t.Errorf("%s takes %d samples, want about %d", length, samples, most)
		}
	}
}

func TestAnIdleSandboxIsSampledLessUntilItComputes(t *testing.T) {
	for _, c := range []struct{ waited, used, want time.Duration }{
		{time.Second, time.Millisecond, 2 * time.Second},
		{4 * time.Second, 0, 5 * time.Second},
		{5 * time.Second, time.Second, 0},
	} {
		if got := idleSampleAfter(c.waited, c.used); got != c.want {
			t.Errorf("after using %s in %s, the least wait is %s, want %s", c.used, c.waited, got, c.want)
		}
	}
}
