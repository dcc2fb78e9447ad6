package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// originName is the host that every sandbox is allowed.
	originName = "origin.test"
	// patience bounds each wait for a server, before scaling.
	patience = 2 * time.Minute
)

// A bench is what one row works with. All of it goes when the row ends.
type bench struct {
	rounds  int // zero for the row's own number
	paddock string
	dir     string
	host    sandbox.Host
	busybox v1.Image
	image   string // the reference of what sandboxes run, at first busybox
	undo    []func() error
}

func newBench(rounds int) (_ *bench, err error) {
	b := &bench{rounds: rounds}
	b.paddock, err = testbed.Binary()
	if err != nil {
		return nil, err
	}
	b.busybox, err = testimage.Busybox()
	if err != nil {
		return nil, err
	}
	// Unlike /tmp, this is seldom a tmpfs.
	b.dir, err = os.MkdirTemp("/var/tmp", "paddock-bench-")
	if err != nil {
		return nil, err
	}
	b.host.StateDir = b.path("state")
	b.later(func() error { return os.RemoveAll(b.dir) })
	b.later(b.destroySandboxes)
	// Squid and nginx give up root.
	if err := errors.Join(os.Chmod(b.dir, 0o755), b.use(b.busybox)); err != nil {
		return nil, errors.Join(err, b.close())
	}
	return b, nil
}

func (b *bench) later(undo func() error) { b.undo = append(b.undo, undo) }

func (b *bench) close() (err error) {
	for _, undo := range slices.Backward(b.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (b *bench) destroySandboxes() error {
	boxes, err := b.host.List()
	for _, box := range boxes {
		err = errors.Join(err, box.Destroy(context.Background()))
	}
	return err
}

func (b *bench) path(name string) string { return filepath.Join(b.dir, name) }

// peer returns the path of a program that tools/setup has put under .tools.
func (b *bench) peer(path string) string {
	return filepath.Join(filepath.Dir(b.paddock), "..", ".tools", path)
}

// use makes img the image of the row's sandboxes.
func (b *bench) use(img v1.Image) error {
	dir, err := os.MkdirTemp(b.dir, "image-")
	if err != nil {
		return err
	}
	b.image = "oci:" + dir
	return testimage.WriteLayout(dir, img)
}

// flags are those of every sandbox: an allowlist, and the standard audit by default.
func (b *bench) flags(isolation plan.Isolation) []string {
	return []string{"--state-dir", b.host.StateDir, "--isolation", string(isolation), "--image", b.image, "--allow", originName}
}

// sandboxed returns the command line of a `paddock run` with more flags, "--" and a command.
func (b *bench) sandboxed(isolation plan.Isolation, args ...string) []string {
	return slices.Concat([]string{b.paddock, "run"}, b.flags(isolation), args)
}

// command returns a command that is asked to end when ctx does.
func command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = testbed.Scale(patience)
	return cmd
}

// output runs a command, which must succeed, and returns its standard output.
func output(ctx context.Context, argv ...string) (string, error) {
	var stdout, stderr strings.Builder
	cmd := command(ctx, argv...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s: %w: %s", filepath.Base(argv[0]), err, strings.TrimSpace(stderr.String()))
	}
	return stdout.String(), nil
}

// toExit is a contender that is timed from its start to its exit.
func toExit(name string, argv ...string) contender {
	return contender{name, func(ctx context.Context) (float64, error) {
		start := time.Now()
		_, err := output(ctx, argv...)
		return millisecondsSince(start), err
	}}
}

// toReady is a contender that is timed from its start, or from when it prints the line
// "set" if it does, until it prints "ready". One that is endless is then stopped.
func toReady(name string, endless bool, argv ...string) contender {
	return contender{name, func(ctx context.Context) (float64, error) {
		ctx, cancel := context.WithTimeout(ctx, 5*testbed.Scale(patience))
		defer cancel()
		var stderr bytes.Buffer
		cmd := command(ctx, argv...)
		cmd.Stderr = &stderr
		stdout, err := cmd.StdoutPipe()
		if err != nil {
			return 0, err
		}
		start := time.Now()
		if err := cmd.Start(); err != nil {
			return 0, err
		}
		took, ready := awaitReady(stdout, start)
		if endless {
			cancel()
		}
		if err := cmd.Wait(); !ready || err != nil && !endless {
			return 0, fmt.Errorf("%s did not finish its work (%s): %s", filepath.Base(argv[0]), cmd.ProcessState, bytes.TrimSpace(stderr.Bytes()))
		}
		return took, nil
	}}
}

func awaitReady(r io.Reader, start time.Time) (milliseconds float64, ok bool) {
	for lines := bufio.NewScanner(r); lines.Scan(); {
		switch line := strings.TrimSpace(lines.Text()); {
		case line == "set":
			start = time.Now()
		case strings.HasSuffix(line, "ready"): // firmware may have begun the line
			return millisecondsSince(start), true
		}
	}
	return 0, false
}

// daemon starts a server, for as long as the row lasts, and waits until ready succeeds.
// The server is in the network of host, or in ours if that is nil.
func (b *bench) daemon(ctx context.Context, host *testbed.Host, ready func() error, argv ...string) error {
	log, err := os.CreateTemp(b.dir, "log-")
	if err != nil {
		return err
	}
	defer log.Close()
	life, stop := context.WithCancel(context.WithoutCancel(ctx))
	cmd := command(life, argv...)
	cmd.Stdout, cmd.Stderr = log, log
	if host == nil {
		err = cmd.Start()
	} else {
		err = host.Do(cmd.Start)
	}
	if err != nil {
		stop()
		return err
	}
	ctx, died := context.WithCancel(ctx)
	defer died()
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // its log says more than its status
		died()
		close(exited)
	}()
	b.later(func() error {
		stop()
		<-exited
		return nil
	})
	if err := testbed.Await(ctx, patience, ready); err != nil {
		said, _ := os.ReadFile(log.Name())
		return fmt.Errorf("start %s: %w: %s", filepath.Base(argv[0]), err, bytes.TrimSpace(said))
	}
	return nil
}
