package machine

import "time"

// tscKHz measures the rate of the processor's time-stamp counter. The kernel knows
// it, but reports only the current speed of each core.
func tscKHz() uint64 {
	startTicks, start := readClocks()
	time.Sleep(20 * time.Millisecond)
	endTicks, end := readClocks()
	return uint64(float64(endTicks-startTicks) / end.Sub(start).Seconds() / 1000)
}

// readClocks reads the counter and the clock at the same moment. Of a few tries it
// takes the quickest, in case we were preempted between the two.
func readClocks() (ticks uint64, now time.Time) {
	quickest := ^uint64(0)
	for range 10 {
		before, t, after := readTSC(), time.Now(), readTSC()
		if after-before < quickest {
			quickest, ticks, now = after-before, before, t
		}
	}
	return ticks, now
}
