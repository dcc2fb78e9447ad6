package service

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/paddock-sandbox/paddock/policy"
)

func TestRunningTasksAreNotToldOfHalfASave(t *testing.T) {
	parse := func(text string) *policy.Policy {
		rules, err := policy.Parse("", []byte(text))
		if err != nil {
			t.Fatal(err)
		}
		return rules
	}
	old, half, whole := parse(`profile "a" { namespaces = ["a"] }`), parse("# a comment"), parse(`profile "a" { namespaces = ["b"] }`)
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		rounds := []*policy.Policy{nil, old, old, half, whole, whole}
		var used []*policy.Policy
		onceSettled(ctx, func() (next *policy.Policy) {
			next, rounds = rounds[0], rounds[1:]
			if len(rounds) == 0 {
				cancel()
			}
			return next
		}, func(rules *policy.Policy) { used = append(used, rules) })
		if !slices.Equal(used, []*policy.Policy{old, whole}) {
			t.Errorf("got %v, want the old policy and the whole new one", used)
		}
	})
}
