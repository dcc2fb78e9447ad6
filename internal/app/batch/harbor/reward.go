package harbor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strconv"
	"strings"
)

// maxRewards bounds a reward file, since a label holds the rewards.
const maxRewards = 8 << 10

// rewards are what a verifier gave, by name.
type rewards map[string]float64

// readRewards reads a copy of /logs/verifier.
func readRewards(dir string) (rewards, error) {
	name := "reward.json"
	text, err := readText(dir, name)
	if errors.Is(err, fs.ErrNotExist) {
		name = "reward.txt"
		text, err = readText(dir, name)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errors.New("the tests wrote no reward")
	case err != nil || len(text) > maxRewards:
		return nil, fmt.Errorf("%s is not text of at most %d bytes", name, maxRewards)
	case name == "reward.txt":
		number, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
		if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
			return nil, fmt.Errorf("%s has %.50q, and not a number", name, text)
		}
		return rewards{"reward": number}, nil
	}
	var values map[string]any
	if err := json.Unmarshal([]byte(text), &values); err != nil || len(values) == 0 {
		return nil, fmt.Errorf("%s is not an object of numbers", name)
	}
	r := rewards{}
	for key, value := range values {
		switch value := value.(type) {
		case float64:
			r[key] = value
		case bool: // which is a number to Python
			r[key] = map[bool]float64{true: 1}[value]
		default:
			return nil, fmt.Errorf("%.50q in %s is not a number", key, name)
		}
	}
	return r, nil
}

// reach reports whether each of some rewards is there, and at least as high as given.
func (r rewards) reach(least map[string]float64) bool {
	for name, want := range least {
		if got, ok := r[name]; !ok || got < want {
			return false
		}
	}
	return true
}

// meanOf counts a reward that a step lacks as zero.
func meanOf(steps []rewards) rewards {
	mean := rewards{}
	for _, step := range steps {
		for name, value := range step {
			mean[name] += value
		}
	}
	for name, sum := range mean {
		mean[name] = max(-math.MaxFloat64, min(sum/float64(len(steps)), math.MaxFloat64))
	}
	return mean
}
