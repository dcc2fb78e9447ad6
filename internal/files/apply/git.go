package apply

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// A repo runs the user's git at the top of their work tree, with no hooks.
type repo struct {
	ctx context.Context
	dir string
	env []string
	// owner is who git runs as, if we are root and the directory is somebody else's.
	owner *syscall.Credential
}

func openRepo(ctx context.Context, dir string) (r repo, prefix string, err error) {
	r = repo{ctx: ctx, dir: dir, env: os.Environ()}
	info, err := os.Stat(dir)
	if err != nil {
		return r, "", err
	}
	// Records are root's, so this often runs under sudo. The repository must not become root's.
	if stat := info.Sys().(*syscall.Stat_t); os.Geteuid() == 0 && stat.Uid != 0 {
		r.owner = &syscall.Credential{Uid: stat.Uid, Gid: stat.Gid}
		home := "/nonexistent"
		if account, err := user.LookupId(strconv.Itoa(int(stat.Uid))); err == nil {
			home = account.HomeDir
		}
		r.env = append(r.env, "HOME="+home, "XDG_CONFIG_HOME=")
	}
	prefix, err = r.git(nil, "rev-parse", "--show-prefix")
	if err != nil {
		return r, "", err
	}
	r.dir, err = r.git(nil, "rev-parse", "--show-toplevel")
	return r, prefix, err
}

// git returns a command's output, less its last newline.
func (r repo) git(stdin io.Reader, args ...string) (string, error) {
	safe := []string{"-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", "-c", "submodule.recurse=false", "-c", "core.splitIndex=false"}
	cmd := exec.CommandContext(r.ctx, "git", slices.Concat(safe, args)...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stderr = r.dir, r.env, stdin, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: r.owner}
	out, err := cmd.Output()
	if err != nil && stderr.Len() > 0 {
		return "", fmt.Errorf("git %s: %.2000s", args[0], bytes.TrimSpace(stderr.Bytes()))
	} else if err != nil {
		return "", fmt.Errorf("git %s: %w", args[0], err)
	}
	return strings.TrimSuffix(string(out), "\n"), nil
}

// An entry is a file in git's index. The zero value is none.
type entry struct{ mode, id string }

func (r repo) entries() (map[string]entry, error) {
	listing, err := r.git(nil, "ls-files", "--stage", "-z")
	entries := map[string]entry{}
	for line := range strings.SplitSeq(listing, "\x00") {
		about, name, _ := strings.Cut(line, "\t")
		if fields := strings.Fields(about); len(fields) == 3 {
			entries[name] = entry{fields[0], fields[1]}
		}
	}
	return entries, err
}

func (r repo) update(entries map[string]entry) error {
	var lines bytes.Buffer
	for name, e := range entries {
		if e == (entry{}) {
			e = entry{"0", strings.Repeat("0", 40)}
		}
		fmt.Fprintf(&lines, "%s %s\t%s\x00", e.mode, e.id, name)
	}
	_, err := r.git(&lines, "update-index", "-z", "--index-info")
	return err
}

// commit records the index.
func (r repo) commit(parent, message string) (string, error) {
	tree, err := r.git(nil, "write-tree")
	if err != nil {
		return "", err
	}
	if _, err := r.git(nil, "var", "GIT_COMMITTER_IDENT"); err != nil {
		r.env = append([]string{"GIT_AUTHOR_NAME=Paddock", "GIT_AUTHOR_EMAIL=paddock@localhost", "GIT_COMMITTER_NAME=Paddock", "GIT_COMMITTER_EMAIL=paddock@localhost"}, r.env...)
	}
	return r.git(strings.NewReader(message), "commit-tree", "--no-gpg-sign", "-p", parent, tree)
}
