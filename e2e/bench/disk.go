package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// writers is a Python program that writes to files in its working directory, past the cache. Its
// arguments are the number of threads, and the KiB and number of each one's writes. It says "set" as
// it begins to, and first waits until a sandbox's bound is in force.
const writers = `import mmap, os, sys, threading, time
threads, size, count = map(int, sys.argv[1:])
data = mmap.mmap(-1, size << 10)
data.write(b"x" * len(data))
def write(n):
    file = os.open("written-%d" % n, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    for i in range(count): os.pwrite(file, data, i * len(data) % (32 << 20))
threads = [threading.Thread(target=write, args=[n]) for n in range(threads)]
time.sleep(1.2)
print("set", flush=True)
for t in threads: t.start()
for t in threads: t.join()
print("ready")`

func (b *bench) disk(ctx context.Context) error {
	python, err := testimage.Python()
	if err == nil {
		err = b.use(python)
	}
	if err == nil {
		err = b.shareDisk(ctx, plan.Namespace, "namespace")
	}
	if err != nil {
		return err
	}
	return b.eachVMM(func(v vmm) error { return b.shareDisk(ctx, v.isolation, v.title) })
}

// shareDisk times a sandbox's writes beside another that floods the disk. The control is the
// same flood outside any sandbox, where nothing bounds it.
func (b *bench) shareDisk(ctx context.Context, isolation plan.Isolation, title string) error {
	write := func(dir string, args ...string) []string {
		return append([]string{"sh", "-c", `cd "$0" && exec python3 -c "$@"`, dir, writers}, args...)
	}
	inSandbox := func(args ...string) []string {
		return b.sandboxed(isolation, slices.Concat(everyCPU(), []string{"--disk", "2GiB", "--"}, write("/tmp", args...))...)
	}
	flood := []string{"16", "16384", "1000000"}
	measure := func(r race, args ...string) error {
		victim := toReady("alone", false, inSandbox(args...)...)
		return b.run(ctx, r, beside("beside a sandbox's flood", inSandbox(flood...), victim), beside("beside the host's flood", write(b.dir, flood...), victim), victim)
	}
	if err := measure(race{"256 MiB from two writers: " + title, "ms", 3, target{most: 0.1}}, "2", "1024", "128"); err != nil {
		return err
	}
	return measure(race{"100 writes of 4 KiB, one at a time: " + title, "ms", 3, target{most: 0.1}}, "1", "4", "100")
}

// beside returns a contender that is tried while a command runs, once that has printed a word.
func beside(name string, argv []string, c contender) contender {
	return contender{name, func(ctx context.Context) (float64, error) {
		life, stop := context.WithCancel(ctx)
		defer stop()
		cmd := command(life, argv...)
		stdout, err := cmd.StdoutPipe()
		if err != nil {
			return 0, err
		}
		if err := cmd.Start(); err != nil {
			return 0, err
		}
		defer func() {
			stop()
			_ = cmd.Wait() // it was stopped
		}()
		if _, err := fmt.Fscanln(stdout, new(string)); err != nil {
			return 0, fmt.Errorf("start the flood: %w", err)
		}
		return c.try(ctx)
	}}
}
