package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
)

// A contender is one way to do a row's work. Each call of try does it once.
type contender struct {
	name string
	try  func(context.Context) (float64, error)
}

// A series is what was measured of one contender.
type series struct {
	name    string
	samples []float64
}

func (s series) median() float64 {
	sorted := slices.Sorted(slices.Values(s.samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// A target bounds the ratio of a first series' median to a second's. The zero one is none.
type target struct {
	most, least float64
}

func (t target) judge(value float64, unit string) string {
	bound, limit, met := "at most", t.most, value <= t.most
	if t.least != 0 {
		bound, limit, met = "at least", t.least, value >= t.least
	}
	switch {
	case t == target{}:
		return ""
	case met:
		return fmt.Sprintf("; target %s %g%s: met", bound, limit, unit)
	}
	return fmt.Sprintf("; target %s %g%s: MISSED", bound, limit, unit)
}

// A race sets its first contender against its second, and shows any others.
type race struct {
	title, unit string
	rounds      int
	target      target
}

// run has the contenders take turns, each round beginning with the next of them, so that
// none always follows the same other. One round comes first to fill caches, and is not counted.
func (b *bench) run(ctx context.Context, r race, contenders ...contender) error {
	results := make([]series, len(contenders))
	for round := range 1 + cmp.Or(b.rounds, r.rounds) {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			sample, err := contenders[i].try(ctx)
			if err != nil {
				return fmt.Errorf("%s: %w", contenders[i].name, err)
			}
			if round > 0 {
				results[i] = series{contenders[i].name, append(results[i].samples, sample)}
			}
		}
	}
	r.report(results...)
	return nil
}

func (r race) report(results ...series) {
	r.show(results...)
	ratio := results[0].median() / results[1].median()
	fmt.Printf("  ratio %.2f×%s\n", ratio, r.target.judge(ratio, "×"))
}

func (r race) show(results ...series) {
	fmt.Println(r.title)
	for _, s := range results {
		fmt.Printf("  %-40s %9.1f %-10s (%.1f to %.1f, n=%d)\n", s.name, s.median(), r.unit, slices.Min(s.samples), slices.Max(s.samples), len(s.samples))
	}
}

func millisecondsSince(start time.Time) float64 { return time.Since(start).Seconds() * 1000 }
