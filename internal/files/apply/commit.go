package apply

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

const identity = `[^<>\n]* <[^<>\n]*> (?:0|[1-9]\d{0,11}) [+-]\d{4}\n`

var (
	commitStart = lazy.Regexp(`^tree \w+\n((?:parent [0-9a-f]+\n)*)`)
	// commitPeople matches what follows, up to other headers such as a signature.
	commitPeople = lazy.Regexp(`^author ` + identity + `committer ` + identity + `(?:encoding [\w-]+\n)?`)
	// controls could command the terminal of whoever reads the log.
	controls = lazy.Regexp(`[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\x{80}-\x{9f}]`)
)

// buildCommits makes the task's commits again, in the user's repository. One that needs no
// conversion gets the ID that it had. It notes why any cannot be made.
func (b *builder) buildCommits() {
	for _, c := range b.work.commits {
		id, err := b.buildCommit(c)
		if err != nil {
			b.failed[c.id] = err
		} else {
			b.commits[c.id] = id
		}
	}
}

func (b *builder) buildCommit(c *commit) (string, error) {
	text := controls().ReplaceAllString(c.text, "?")
	start := commitStart().FindStringSubmatch(text)
	if start == nil {
		return "", fmt.Errorf("commit %.12s is malformed", c.id)
	}
	var parents []string
	for line := range strings.Lines(start[1]) {
		parent, err := b.userCommit(strings.TrimSpace(strings.TrimPrefix(line, "parent ")))
		if err != nil {
			return "", err
		}
		if !slices.Contains(parents, parent) {
			parents = append(parents, parent)
		}
	}
	files, err := b.repo.readTree(append(parents, "")[0])
	if err != nil {
		return "", err
	}
	if err := b.applyChanges(files, c.changes, true); err != nil {
		return "", fmt.Errorf("commit %.12s: %w", c.id, err)
	}
	treeID, err := b.repo.writeTree(b.store.dir, files)
	if err != nil {
		return "", fmt.Errorf("commit %.12s: %w", c.id, err)
	}

	links := strings.Join(append([]string{"tree " + treeID}, parents...), "\nparent ") + "\n"
	rest := text[len(start[0]):]
	people := commitPeople().FindString(rest)
	headers, message, _ := strings.Cut(rest, "\n\n")
	switch {
	case people == "":
		return b.repo.git(strings.NewReader(links+"author Paddock <paddock@localhost> 0 +0000\ncommitter Paddock <paddock@localhost> 0 +0000\n\n"+message),
			"hash-object", "-w", "-t", "commit", "--stdin")
	case links != start[0] || headers == rest: // a signature would no longer hold
		rest = people + "\n" + message
	}
	return b.repo.git(strings.NewReader(links+rest), "hash-object", "-w", "-t", "commit", "--stdin")
}

// userCommit returns what a commit of the sandbox is in the user's repository. One that the task
// did not make must be in the history of the base or of a remote, and not on some private branch.
func (b *builder) userCommit(id string) (string, error) {
	if made, ok := b.commits[id]; ok {
		return made, nil
	}
	if err := b.failed[id]; err != nil {
		return "", err
	}
	if b.repo.findCommit(id) == id {
		remotes, _ := b.repo.git(nil, "for-each-ref", "--count=1", "--contains", id, "refs/remotes") // after a failure there is none
		if remotes != "" || b.base != "" && b.repo.succeeds("merge-base", "--is-ancestor", id, b.base) {
			b.commits[id] = id
			return id, nil
		}
	}
	return "", fmt.Errorf("it builds on commit %.12s, which is not in the history of the base or of a remote: fetch that", id)
}

// buildRef returns the object for one of the task's refs.
func (b *builder) buildRef(ref history.Note) (string, error) {
	id, err := b.userCommit(ref.ID)
	if err != nil || ref.Text == "" {
		return id, err
	}
	_, rest, found := strings.Cut(controls().ReplaceAllString(ref.Text, "?"), "\ntag ")
	if !found {
		return "", errors.New("its tag is malformed")
	}
	return b.repo.git(strings.NewReader("object "+id+"\ntype commit\ntag "+rest), "mktag")
}

// addRef makes a ref below refs/, and returns its name. A ref that is there never moves: if
// the name is taken by something else, it gets a number.
func (r repo) addRef(namespace, name, id string) (string, error) {
	const maxTries = 100
	name = strings.TrimPrefix(strings.TrimPrefix(name, "refs/"), "heads/")
	var err error
	for try := 1; try <= maxTries; try++ {
		free := namespace + "/" + name
		if try > 1 {
			free = fmt.Sprintf("%s/%s-%d", namespace, strings.ReplaceAll(name, "/", "-"), try)
		}
		if existing, _ := r.git(nil, "rev-parse", "--verify", "--quiet", "refs/"+free); existing == id {
			return free, nil
		}
		err = r.run(nil, nil, "update-ref", "--no-deref", "refs/"+free, id, "")
		if err == nil {
			return free, nil
		}
	}
	return "", err
}
