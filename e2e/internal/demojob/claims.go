package demojob

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Claim is something that should be true of a run. Err says why it is not.
type Claim struct {
	Text string
	Err  error
}

// Check tests each claim against what the hosts, Vault, Nomad and the record saw.
func (r *Run) Check(ctx context.Context) []Claim {
	return []Claim{
		{"the model API got the key that Vault holds", r.authenticated()},
		{"the agent had only a placeholder, and the key is in no log or record", r.keyUnseen()},
		{"the other host was never reached, and the agent was told why at once", r.denied()},
		{fmt.Sprintf("Nomad reports the agent's exit status, %d", exitCode), r.exited()},
		{"the audit log has the agent's start and both connections", r.audited()},
		{"the task's Vault token is revoked", r.revoked(ctx)},
	}
}

func (r *Run) authenticated() error {
	if n := r.world.authenticated.Load(); n != 1 {
		return fmt.Errorf("%d requests had it", n)
	}
	if !strings.Contains(r.Stdout, answer) {
		return errors.New("the agent did not print the model's answer")
	}
	return nil
}

func (r *Run) keyUnseen() error {
	if placeholder := (plan.Credential{Name: "model"}).Placeholder(); !strings.Contains(r.Stdout, "MODEL_API_KEY="+placeholder+"\n") {
		return errors.New("the agent did not print the placeholder")
	}
	if strings.Contains(r.Stdout+r.Stderr+r.String(), r.world.key) {
		return errors.New("the key is in the task's output or events")
	}
	return filepath.WalkDir(r.Record, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		if bytes.Contains(data, []byte(r.world.key)) {
			return fmt.Errorf("the key is in %s", path)
		}
		return err
	})
}

var denial = regexp.MustCompile(`(?s)Denied after ([0-9.]+s): .*` + regexp.QuoteMeta(attackerHost) + `.*allow`)

func (r *Run) denied() error {
	if n := r.world.attacker.Connections(); n != 0 {
		return fmt.Errorf("it got %d connections", n)
	}
	match := denial.FindStringSubmatch(r.Stdout)
	if match == nil {
		return errors.New("the agent printed no denial that names the host and what would allow it")
	}
	if took, _ := time.ParseDuration(match[1]); took > testbed.Scale(20*time.Second) {
		return fmt.Errorf("the denial took %s, as a timeout would", took)
	}
	// The control: it is the sandbox that stood in the way.
	reply, err := testbed.Client().Get("https://" + attackerHost)
	if err != nil {
		return fmt.Errorf("it cannot be reached from outside the sandbox either: %w", err)
	}
	return reply.Body.Close()
}

func (r *Run) exited() error {
	if exit := r.Exit(); exit.ExitCode != exitCode {
		return fmt.Errorf("it reports %s", exit.DisplayMessage)
	}
	return nil
}

func (r *Run) audited() error {
	log, err := os.ReadFile(filepath.Join(r.Record, record.AuditFile))
	if err != nil {
		return err
	}
	var seen []string
	for line := range bytes.Lines(log) {
		var e record.Event
		if err := json.Unmarshal(line, &e); err != nil {
			return err
		}
		switch e.Type {
		case record.TypeExec:
			seen = append(seen, fmt.Sprint(e.Source, " exec ", e.Argv))
		case record.TypeNet:
			seen = append(seen, e.Verdict+" "+e.Host)
		}
	}
	for _, want := range []string{"guest exec [python -u /local/agent.py]", "allow " + modelHost, "deny " + attackerHost} {
		if !slices.Contains(seen, want) {
			return fmt.Errorf("%q is not among %q", want, seen)
		}
	}
	return nil
}

// revoked needs no control: the key could only be read with a token.
func (r *Run) revoked(ctx context.Context) error {
	n, err := r.world.vault.Logins(ctx)
	if n != 0 {
		return fmt.Errorf("%d tokens are alive", n)
	}
	return err
}
