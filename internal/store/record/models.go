package record

import (
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

const (
	// MaxModels is how many models have a total of their own. An upstream or a workload names them.
	MaxModels = 64
	// OtherModels stands for the models beyond a limit, and for a model that nothing named.
	OtherModels = "other"
)

// modelTotals adds up what a log's requests have used, by model, in the order of first use.
type modelTotals []summary.ModelTotal

func (t *modelTotals) add(used summary.ModelUsage) {
	if used.Tokens() == 0 {
		return
	}
	index := func(model string) int {
		return slices.IndexFunc(*t, func(total summary.ModelTotal) bool { return total.Model == model })
	}
	if used.Model == "" || index(used.Model) < 0 && len(*t) >= MaxModels {
		used.Model = OtherModels
	}
	if index(used.Model) < 0 {
		*t = append(*t, summary.ModelTotal{Model: used.Model})
	}
	(*t)[index(used.Model)].Add(used)
}
