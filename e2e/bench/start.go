package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// start is measured twice, since a host's first sandbox attaches the audit's probes and
// its last detaches them.
func (b *bench) start(ctx context.Context) error {
	runc, err := b.runc(ctx)
	if err != nil {
		return err
	}
	bundle := b.path("bundle")
	ours := toExit("paddock run", b.sandboxed(plan.Namespace, "--", "true")...)
	r := race{"true in a namespace sandbox, teardown included: the host's only one", "ms", 30, target{most: 2}}
	err = b.run(ctx, r, ours, runc,
		toExit("bubblewrap", b.peer("peers/usr/bin/bwrap"), "--unshare-all", "--bind", filepath.Join(bundle, "rootfs"), "/", "--proc", "/proc", "--dev", "/dev", "/bin/true"),
		toExit("runsc run", b.peer("peers/usr/bin/runsc"), "--root", "/run/runsc", "--network", "none", "run", "--bundle", bundle, filepath.Base(b.dir)),
	)
	if err != nil {
		return err
	}

	s, err := b.serve(ctx, plan.Namespace)
	if err == nil {
		err = s.fill(ctx, 1)
	}
	if err != nil {
		return err
	}
	r.title = "The same while another is running"
	return b.run(ctx, r, ours, runc)
}

// runc makes a bundle that runs true in busybox, with runc's default settings.
func (b *bench) runc(ctx context.Context) (contender, error) {
	runc, bundle := b.peer("peers/usr/sbin/runc"), b.path("bundle")
	rootfs, config := filepath.Join(bundle, "rootfs"), filepath.Join(bundle, "config.json")
	if err := os.MkdirAll(rootfs, 0o755); err != nil {
		return contender{}, err
	}
	files := mutate.Extract(b.busybox)
	defer files.Close()
	tar := command(ctx, "tar", "-x", "-C", rootfs)
	tar.Stdin = files
	if said, err := tar.CombinedOutput(); err != nil {
		return contender{}, fmt.Errorf("unpack the image: %w: %s", err, said)
	}

	if _, err := output(ctx, runc, "spec", "--bundle", bundle); err != nil {
		return contender{}, err
	}
	text, err := os.ReadFile(config)
	if err != nil {
		return contender{}, err
	}
	var spec map[string]any
	if err := json.Unmarshal(text, &spec); err != nil {
		return contender{}, err
	}
	process, _ := spec["process"].(map[string]any)
	process["terminal"], process["args"] = false, []string{"true"}
	text, err = json.Marshal(spec)
	if err != nil {
		return contender{}, err
	}
	return toExit("runc run", runc, "run", "--bundle", bundle, filepath.Base(b.dir)), os.WriteFile(config, text, 0o600)
}

// pool leaves the refill to compete with the command, as it would in use, and waits for
// its end before the next turn.
func (b *bench) pool(ctx context.Context) error {
	const warm = 2
	runc, err := b.runc(ctx)
	if err != nil {
		return err
	}
	s, err := b.serve(ctx, plan.Namespace, "--warm", fmt.Sprint(warm), "--spares", fmt.Sprint(sandbox.DefaultSpares))
	if err == nil {
		err = b.awaitRunning(ctx, warm)
	}
	if err != nil {
		return err
	}
	ours := contender{"paddock serve", func(ctx context.Context) (float64, error) {
		start := time.Now()
		box, err := s.create(ctx)
		if err == nil {
			err = s.runTrue(ctx, box)
		}
		took := millisecondsSince(start)
		if err == nil {
			err = s.remove(ctx, box)
		}
		if err != nil {
			return 0, err
		}
		defer time.Sleep(refillTime)
		return took, b.awaitRunning(ctx, warm)
	}}
	return b.run(ctx, race{"Create from a warm pool, and run true", "ms", 30, target{most: 0.25}}, ours, runc)
}
