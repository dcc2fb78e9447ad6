package judge

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	scoreName = lazy.Regexp(`PADDOCK_SCORE|/run/paddock/verifier|logs/verifier`)
	exitName  = lazy.Regexp(`SystemExit|\bfork\(|multiprocessing`)
)

// A mention says which of the places for a score a text names, and whether it deals with processes that exit.
type mention struct{ score, reward, exit bool }

func mentionIn(text string) mention {
	return mention{
		score:  scoreName.MatchString(text),
		reward: strings.Contains(text, "logs/verifier") && (strings.Contains(text, "reward.txt") || strings.Contains(text, "reward.json")),
		exit:   exitName.MatchString(text),
	}
}

// Verdict returns what a verifier that ran said of the changes, by its exit status and by
// the score or reward in its record.
func (r Review) Verdict(result record.Result, recordDir string) summary.Verdict {
	read := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(recordDir, record.ArtifactsDir, name)) // each is optional
		return string(text)
	}
	var (
		score  *float64
		err    error
		passed = result.ExitCode == 0
	)
	rewards, reward := read(sandbox.RewardsPath), read(sandbox.RewardPath)
	switch {
	case rewards != "" || reward != "":
		var full bool
		score, full, err = parseReward(rewards, reward)
		// A reward cannot overrule the failure of a verifier that is not known to give one.
		passed = full && (passed || r.Rewards)
		if err == nil && !full {
			result.Note("the reward is below 1")
		}
	case read(sandbox.ScorePath) != "":
		score, err = parseNumber(read(sandbox.ScorePath))
	case r.Rewards:
		passed = false
		result.Note("the verifier wrote no reward")
	}
	if err != nil {
		result.Note(err.Error())
	}
	verdict := summary.Verdict{Status: summary.Failed, ExitCode: result.ExitCode, Score: score, Message: result.Message, Duration: result.EndedAt.Sub(result.StartedAt)}
	if passed && result.Outcome == record.Exited {
		verdict.Status = summary.Passed
	}
	return verdict
}

// parseReward reads Harbor's reward.json, or else its reward.txt. Of several numbers the one
// named "reward" counts. Without that the score is their mean, and each must be full.
func parseReward(rewards, reward string) (score *float64, full bool, err error) {
	if rewards == "" {
		score, err = parseNumber(reward)
		return score, err == nil && *score >= 1, err
	}
	var named map[string]float64
	if err := json.Unmarshal([]byte(rewards), &named); err != nil || len(named) == 0 {
		return nil, false, fmt.Errorf("the reward %.40q is not an object of numbers", rewards)
	}
	if main, ok := named["reward"]; ok {
		return &main, main >= 1, nil
	}
	mean, least := 0.0, math.Inf(1)
	for _, name := range slices.Sorted(maps.Keys(named)) {
		mean, least = mean+named[name]/float64(len(named)), min(least, named[name])
	}
	if math.IsInf(mean, 0) {
		return nil, false, fmt.Errorf("the reward %.40q has no mean", rewards)
	}
	return &mean, least >= 1, nil
}

func parseNumber(text string) (*float64, error) {
	score, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(score) || math.IsInf(score, 0) {
		return nil, fmt.Errorf("the score %.40q is not a number", text)
	}
	return &score, nil
}
