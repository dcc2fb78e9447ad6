package main

import (
	"context"
	"strings"
	"testing"
)

func TestContendersTakeTurns(t *testing.T) {
	var order string
	named := func(name string) contender {
		return contender{name, func(context.Context) (float64, error) {
			order += name
			return 1, nil
		}}
	}
	if err := new(bench).run(t.Context(), race{rounds: 2}, named("a"), named("b"), named("c")); err != nil {
		t.Fatal(err)
	}
	if want := "abc" + "bca" + "cab"; order != want {
		t.Errorf("got the order %s, want %s", order, want)
	}
}

func TestMedian(t *testing.T) {
	for want, samples := range map[float64][]float64{7: {7}, 2: {9, 1, 2}, 2.5: {3, 100, 1, 2}} {
		if got := (series{samples: samples}).median(); got != want {
			t.Errorf("the median of %v is %v, want %v", samples, got, want)
		}
	}
}

func TestTargets(t *testing.T) {
	for _, c := range []struct {
		target
		value float64
		want  string
	}{
		{target{most: 3}, 3, "met"},
		{target{most: 3}, 3.01, "MISSED"},
		{target{least: 0.4}, 0.4, "met"},
		{target{least: 0.4}, 0.39, "MISSED"},
	} {
		if got := c.judge(c.value, "×"); !strings.HasSuffix(got, c.want) {
			t.Errorf("%+v judges %v as %q, want %s", c.target, c.value, got, c.want)
		}
	}
}
