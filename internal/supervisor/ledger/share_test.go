package ledger

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// onNodes returns an account of 1,000 tokens, and so many requests, in the ledgers of three nodes.
func onNodes(requests int) (nodes []*Account) {
	for range 3 {
		store := &inMemory{pages: map[string][]byte{}, repeats: true}
		nodes = append(nodes, Open(Terms{Store: store.update, Name: "a", MaxTokens: 1000, MaxRequests: requests}))
	}
	return nodes
}

func give(t *testing.T, a *Account, holder string, among int) plan.BudgetShare {
	t.Helper()
	share, err := a.Give(t.Context(), holder, among)
	must(t, err)
	return share
}

// ask makes a request, and reports whether it was admitted.
func ask(t *testing.T, a *Account, tokens int) bool {
	t.Helper()
	id, err := a.Reserve(t.Context(), tokens, func() { t.Fatal("it waits") })
	if errors.As(err, new(ExhaustedError)) {
		return false
	}
	must(t, err)
	a.Settle(id, tokens)
	must(t, a.Sync(t.Context()))
	return true
}

func wantLeft(t *testing.T, a *Account, want int) {
	t.Helper()
	got := 0
	for ask(t, a, 50) {
		got += 50
	}
	if got != want {
		t.Errorf("%d tokens were left, want %d", got, want)
	}
}

func TestOneStaysAndOneMoves(t *testing.T) {
	nodes := onNodes(0)
	spend(t, nodes[0], 400)
	must(t, nodes[1].Receive(t.Context(), give(t, nodes[0], "fork", 2)))
	must(t, nodes[1].Receive(t.Context(), give(t, nodes[0], "fork", 2))) // as when a drain is run again
	wantLeft(t, nodes[0], 300)
	wantLeft(t, nodes[1], 300)
}

func TestAShareThatDoesNotArriveIsCountedOnce(t *testing.T) {
	nodes := onNodes(0)
	give(t, nodes[0], "stays", 2)
	must(t, nodes[0].Reclaim(t.Context(), "stays"))
	must(t, nodes[0].Reclaim(t.Context(), "stays"))
	share := give(t, nodes[0], "moves", 1)
	must(t, errors.Join(nodes[1].Receive(t.Context(), share), nodes[1].Forgo(t.Context(), share), nodes[2].Receive(t.Context(), share)))
	for i, want := range []int{0, 0, 1000} {
		wantLeft(t, nodes[i], want)
	}
}

// Four forks spend and move at random, and at last meet on one node and use up the rest.
func TestMovesNeitherMakeNorLoseBudget(t *testing.T) {
	for seed := range uint64(60) {
		random, maxRequests := rand.New(rand.NewPCG(seed, 0)), int(seed%2)*9
		nodes, places := onNodes(maxRequests), make([]int, 4)
		var tokens, requests, overshoots int
		reached := map[int]bool{0: true}
		use := func(node, n int) bool {
			admitted := ask(t, nodes[node], n)
			if admitted {
				tokens, requests = tokens+n, requests+1
			}
			if admitted && n > 200 {
				overshoots++
			}
			return admitted
		}
		move := func(fork, to int) {
			among := 0
			for _, place := range places {
				if place == places[fork] {
					among++
				}
			}
			must(t, nodes[to].Receive(t.Context(), give(t, nodes[places[fork]], fmt.Sprint(fork), among)))
			must(t, nodes[to].Reclaim(t.Context(), fmt.Sprint(fork))) // which must find nothing from an earlier stay
			places[fork], reached[to] = to, true
		}
		for range 12 {
			fork := random.IntN(len(places))
			use(places[fork], 1+random.IntN(70))
			move(fork, random.IntN(len(nodes)))
		}
		if seed%3 == 0 {
			for _, place := range places {
				use(place, 5000)
			}
			if overshoots > 1 {
				t.Fatalf("with seed %d, %d requests passed the limit", seed, overshoots)
			}
			continue
		}
		for fork := range places {
			move(fork, 0)
		}
		for tokens < 1000 && use(0, min(100, 1000-tokens)) {
			continue
		}
		isUsedUp := tokens == 1000 || maxRequests > 0 && requests == maxRequests
		if !isUsedUp || maxRequests > 0 && requests > maxRequests || use(0, 1) || reached[1] && use(1, 1) || reached[2] && use(2, 1) {
			t.Fatalf("with seed %d they used %d tokens in %d requests", seed, tokens, requests)
		}
	}
}

func TestUseComesOnTopOfWhatIsKnown(t *testing.T) {
	a := onNodes(0)[0]
	a.AtLeast = 900
	must(t, a.Begin(t.Context(), ""))
	wantLeft(t, a, 100)
}

func TestAStoredDivision(t *testing.T) {
	const page = `{"version": 1, "accounts": {"a": {"expires": "2000-02-01T00:00:00Z", "lineage": "l", "away": {"tokens": 880, "requests": 0},
		"strict": true, "given": {"stays": {"id": "g", "holder": "stays", "lineage": "l", "size": {"tokens": 200, "requests": 0}}}, "received": ["r"]}}}`
	inFakeTime(t, 0, func(t *testing.T, store *inMemory, open func() *Account) {
		store.pages["ca"] = []byte(page)
		a := open()
		must(t, a.Receive(t.Context(), plan.BudgetShare{ID: "r", Lineage: "l", Size: plan.Amount{Tokens: 500}}))
		wantLeft(t, a, 100)
		must(t, a.Reclaim(t.Context(), "stays"))
		must(t, a.Receive(t.Context(), plan.BudgetShare{ID: "new", Lineage: "l", Size: plan.Amount{Tokens: 50}}))
		wantLeft(t, a, 250)
	})
}
