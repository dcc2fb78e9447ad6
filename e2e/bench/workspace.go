package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	workspaceFiles = 100_000
	// workspaceEdit changes one file, adds one and deletes one.
	workspaceEdit = "echo edited >>d0/d0/f0.txt; echo new >d1/new.txt; rm d2/d0/f0.txt"
)

// workspace takes a repository into a sandbox, and a patch out. Its peer does the least that gives
// the same: a copy of the files, and a comparison. It has no repository to copy or to read.
func (b *bench) workspace(ctx context.Context) error {
	tree, copied, recordDir := b.path("tree"), b.path("copy"), b.path("record")
	if err := makeRepository(ctx, tree); err != nil {
		return err
	}
	run := b.sandboxed(plan.Namespace, "--workspace", tree, "--record", recordDir, "--disk", "2GiB", "--", "sh", "-ec", workspaceEdit)
	inSandbox := func(name string, forget ...string) contender {
		return contender{name, func(ctx context.Context) (float64, error) {
			took, err := cpuTime(ctx, append(forget, recordDir), run...)
			if err != nil {
				return 0, err
			}
			patch, err := os.ReadFile(filepath.Join(recordDir, record.PatchFile))
			if files := strings.Count(string(patch), "diff --git"); err == nil && files != 3 {
				return 0, fmt.Errorf("the patch has %d files, and should have 3", files)
			}
			return took, err
		}}
	}
	peer := contender{"tar, and diff -r", func(ctx context.Context) (float64, error) {
		script := `mkdir "$1"; tar -C "$0" --exclude .git -c . | tar -C "$1" -x; cd "$1"; ` + workspaceEdit + `; diff -ruN -x .git "$0" . || test $? = 1`
		return cpuTime(ctx, []string{copied}, "sh", "-ec", script, tree, copied)
	}}
	title := fmt.Sprintf("CPU time for a workspace of %d files, in and out", workspaceFiles)
	return b.run(ctx, race{title, "ms", 3, target{most: 1.5}},
		inSandbox("paddock run, the first", filepath.Join(b.host.StateDir, "workspaces")), peer, inSandbox("paddock run, another on the same files"))
}

// makeRepository commits and packs files of 100 to 4,000 bytes, 50 to a directory.
func makeRepository(ctx context.Context, dir string) error {
	random := rand.New(rand.NewPCG(1, 2))
	for i := range workspaceFiles {
		name := filepath.Join(dir, fmt.Sprintf("d%d/d%d/f%d.txt", i/2500, i/50%50, i%50))
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(name, []byte(strings.Repeat(fmt.Sprintf("a line of f%08d\n", i), 5+random.IntN(196))), 0o644); err != nil {
			return err
		}
	}
	// With that threshold git packs the files at once, which leaves only the trees to repack.
	script := `cd "$0"; git init -q; git -c core.bigFileThreshold=1 add -A; git -c user.name=t -c user.email=t@t.test -c gc.auto=0 commit -qm first; git repack -dq`
	_, err := output(ctx, "sh", "-ec", script, dir)
	return err
}

// cpuTime removes some paths, runs a command, and returns the milliseconds of CPU time that it and its descendants took.
func cpuTime(ctx context.Context, remove []string, argv ...string) (float64, error) {
	for _, path := range remove {
		if err := os.RemoveAll(path); err != nil {
			return 0, err
		}
	}
	before := childrensTime()
	_, err := output(ctx, argv...)
	return (childrensTime() - before).Seconds() * 1000, err
}

func childrensTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage) // which cannot fail
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
