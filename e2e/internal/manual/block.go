package manual

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// sudo stands in for the real one, which would reset PATH. Tests are root already.
const sudo = `sudo() { [[ $1 != -n ]] || shift; "$@"; }` + "\n"

// A Block is what stands between two fences.
type Block struct {
	Page     string
	Line     int
	Language string
	Text     string
}

func (b Block) String() string { return fmt.Sprintf("%s.md:%d", b.Page, b.Line) }

// Edit fills in what a reader would. It takes pairs of old and new text, and each old one must be there.
func (b Block) Edit(pairs ...string) (Block, error) {
	if len(pairs)%2 != 0 {
		return b, errors.New("edits come in pairs")
	}
	for pair := range slices.Chunk(pairs, 2) {
		if !strings.Contains(b.Text, pair[0]) {
			return b, fmt.Errorf("%s does not have %q", b, pair[0])
		}
		b.Text = strings.ReplaceAll(b.Text, pair[0], pair[1])
	}
	return b, nil
}

// split returns what a reader types, and what they are told that they will see.
func (b Block) split() (typed, shown string) {
	if b.Language == "sh" {
		return b.Text, ""
	}
	continued := false
	for line := range strings.Lines(b.Text) {
		if command, prompted := strings.CutPrefix(line, "$ "); prompted || continued {
			typed += command
			continued = strings.HasSuffix(line, "\\\n")
		} else {
			shown += line
		}
	}
	return typed, shown
}

// Argv returns a command line that runs the block's commands, and stops at the first to fail.
func (b Block) Argv() []string {
	typed, _ := b.split()
	return []string{"bash", "-euo", "pipefail", "-c", sudo + typed}
}

// Shows returns an error unless each line of output in the block is within a line of
// the real output. The width of spaces does not count, and "..." stands for anything.
func (b Block) Shows(output string) error {
	_, shown := b.split()
	for line := range strings.Lines(shown) {
		pattern := regexp.QuoteMeta(strings.Join(strings.Fields(line), " "))
		pattern = strings.NewReplacer(" ", " +", `\.\.\.`, ".*").Replace(pattern)
		if !regexp.MustCompile(pattern).MatchString(output) {
			return fmt.Errorf("%s shows %q, which is not in the output", b, line)
		}
	}
	return nil
}
