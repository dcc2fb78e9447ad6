package harbor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// fetch copies a file or a directory of a service to a name in root, and reports whether it was there.
func (s *sandbox) fetch(ctx context.Context, a artifact, root *os.Root, name string) (found bool, err error) {
	err = s.get(ctx, a.Service, s.absolute(a.Source), func(archive io.Reader) error { return extract(archive, root, name, a.Exclude) })
	if errors.Is(err, wire.NotFound) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("copy %s: %w", a.Source, err)
	}
	_, err = root.Lstat(name) // a link is left out
	return err == nil, nil
}

// collect runs the collect hooks, and copies the agent's logs and the artifacts. It returns those that were
// there, with their places in root. The main service's come first, since stopping it keeps it from changing the others'.
func (r *run) collect(ctx context.Context, s step, root *os.Root, stopMain bool) (collected []artifact, err error) {
	// What the agent has made too large or unreadable is left out, as in Harbor.
	fetch := func(a artifact) (bool, error) {
		found, err := r.box.fetch(ctx, a, root, a.Destination)
		if err != nil && r.isAgents(ctx, err) {
			r.verdict.Note("%v", err)
			return false, nil
		}
		return found, err
	}
	if _, err := fetch(artifact{Source: agentDir, Service: mainService, Destination: "agent"}); err != nil {
		return nil, err
	}
	for _, isMain := range []bool{true, false} {
		if !isMain && stopMain {
			if err := r.box.stopMain(ctx); err != nil {
				return nil, err
			}
		}
		for _, hook := range s.hooks {
			if (hook.service == mainService) != isMain {
				continue
			}
			if err := r.box.must(ctx, "a collect command", hook); isFailure(err) {
				r.verdict.Note("%v", err)
			} else if err != nil {
				return nil, err
			}
		}
		for _, a := range s.artifacts {
			a.Destination = path.Join("artifacts", cmp.Or(a.Destination, a.Source))
			if _, err := root.Lstat(a.Destination); (a.Service == mainService) != isMain || err == nil { // the first claim holds
				continue
			}
			found, err := fetch(a)
			if err != nil {
				return nil, err
			}
			if found {
				collected = append(collected, a)
			}
		}
	}
	return collected, nil
}

// verifySeparately runs a step's tests in a new sandbox, which gets nothing of the agent's but the artifacts.
func (r *run) verifySeparately(ctx context.Context, s step, root *os.Root, collected []artifact, isLast bool) (rewards, error) {
	r.exposed = nil
	if isLast { // which makes room
		if err := r.box.label(ctx, batch.LabelJudgedAs, r.box.Name); err != nil {
			return nil, err
		}
		if err := r.box.end(ctx); err != nil {
			return nil, err
		}
	}
	judge, err := r.open(ctx, *s.separate, overhead+s.verifier.timeout, false)
	for began := time.Now(); errors.Is(err, wire.NoRoom) && time.Since(began) < roomTimeout && sleep(ctx, 2*time.Second) == nil; {
		judge, err = r.open(ctx, *s.separate, overhead+s.verifier.timeout, false)
	}
	if err != nil {
		return nil, fmt.Errorf("start the verifier: %w", err)
	}
	judge.recordDir = filepath.Join(r.dir, record.VerifierDir)
	if isLast {
		r.last = judge
		return r.judge(ctx, judge, s, root, collected)
	}
	judge.recordDir += "-" + s.name
	got, err := r.judge(ctx, judge, s, root, collected)
	if err != nil && judge.IsDisplaced(ctx) {
		judge.remove()
		return nil, client.ErrDrained
	}
	if err != nil && r.isAgents(ctx, err) { // which cannot be told once it has ended
		err = failure(err.Error())
	}
	if err != nil {
		judge.HasEnded(ctx) // as for the last sandbox
	}
	if endErr := judge.end(ctx); endErr != nil {
		r.exposed = nil
		return nil, endErr
	}
	if result, _ := record.ReadResult(judge.recordDir); err != nil && batch.EndedFromInside(result) {
		err = failure("the verifier's sandbox ended: " + result.Explanation())
	}
	return got, err
}

func (r *run) judge(ctx context.Context, judge *sandbox, s step, root *os.Root, collected []artifact) (rewards, error) {
	const check = `[ -n "$1" ] || [ -e ` + testsDir + `/test.sh ]`
	if err := judge.must(ctx, "looking for test.sh as verifier.user", command{script: check, args: s.tests, user: s.verifier.user, timeout: overhead}); err != nil {
		return nil, err
	}
	if err := judge.label(ctx, batch.LabelExposed, "true"); err != nil {
		return nil, err
	}
	r.exposed = judge
	for _, a := range collected {
		target := judge.absolute(a.Source)
		if err := judge.asRoot(ctx, "making room for "+target, `rm -rf -- "$1" 2>/dev/null; mkdir -p -- "$2"`, target, path.Dir(target)); err != nil {
			return nil, err
		}
		archive := pack(filepath.Join(root.Name(), a.Destination), path.Base(target), nil)
		err := judge.put(ctx, path.Dir(target), archive)
		_ = archive.Close() // a pipe
		if err != nil {
			return nil, fmt.Errorf("give the verifier %s: %w", target, err)
		}
	}
	if err := judge.empty(ctx, verifierDir); err != nil {
		return nil, err
	}
	return r.verify(ctx, judge, s, root)
}

// verify runs a step's tests. Their exit status means nothing.
func (r *run) verify(ctx context.Context, in *sandbox, s step, root *os.Root) (rewards, error) {
	if err := in.setNetwork(ctx, s.verifier.network); err != nil {
		return nil, err
	}
	const dropRewards = `rm -rf "$1"/reward.txt "$1"/reward.json "$1"/test-stdout.txt && mkdir -p "$1" && chmod 777 "$1"`
	if err := in.asRoot(ctx, "removing old rewards", dropRewards, verifierDir); err != nil {
		return nil, err
	}
	if err := r.uploadScript(ctx, in, testsDir+"/test.sh", s.tests...); err != nil {
		return nil, err
	}
	e, err := in.run(ctx, command{script: testsDir + "/test.sh >" + verifierDir + "/test-stdout.txt 2>&1", user: s.verifier.user, env: s.verifierEnv, timeout: s.verifier.timeout})
	if err != nil {
		return nil, err
	}
	if _, err := in.fetch(ctx, artifact{Source: verifierDir, Service: mainService}, root, "verifier"); err != nil {
		return nil, err
	}
	if e.timedOut {
		return nil, e.err("the verifier")
	}
	got, err := readRewards(filepath.Join(root.Name(), "verifier"))
	if err != nil {
		return nil, failure(err.Error())
	}
	return got, in.setNetwork(ctx, in.network)
}
