package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/supervisor/approval"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

const (
	// decideTimeout allows for an SSH agent that asks before it signs.
	decideTimeout = 2 * time.Minute
	maxKeyFile    = 64 << 10
)

// A decider is one run of approve or deny.
type decider struct {
	approve       bool
	fleet         fleetOptions
	task, keyFile string
	json          bool
}

func approveCommand() *cobra.Command {
	return (&decider{approve: true}).command("approve", "Let a waiting request through")
}

func denyCommand() *cobra.Command { return new(decider).command("deny", "Refuse a waiting request") }

func (d *decider) command(name, short string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   name + " [--nomad] SANDBOX [REQUEST --key FILE]",
		Short: short,
		Long: short + `. Without REQUEST, show those that are waiting, with their IDs.

SANDBOX is the name or ID of a sandbox on this host, or with --nomad of an allocation. The key
is an Ed25519 SSH key that the policy names. If it has a passphrase, or FILE is its .pub,
the SSH agent signs.`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), decideTimeout)
			defer cancel()
			return d.connect(ctx, args[0], func(box *client.Sandbox) error {
				waiting, err := box.Approvals(ctx)
				if err != nil {
					return err
				}
				if len(args) == 1 && d.json {
					return printListJSON(cmd.OutOrStdout(), withIDs(waiting))
				} else if len(args) == 1 {
					showWaiting(cmd.OutOrStdout(), waiting)
					return nil
				}
				return d.decide(ctx, cmd.OutOrStdout(), box, waiting, args[1])
			})
		},
	}
	d.fleet.declare(cmd.Flags())
	cmd.Flags().StringVar(&d.task, "task", "", "the task's `NAME`, if the allocation has several")
	cmd.Flags().StringVar(&d.keyFile, "key", "", "sign with the SSH key in `FILE`")
	cmd.Flags().BoolVar(&d.json, "json", false, "show the waiting requests as one JSON array, with bodies in base64")
	return cmd
}

func (d *decider) connect(ctx context.Context, id string, use func(*client.Sandbox) error) error {
	if d.task != "" {
		id += "/" + d.task
	}
	return d.fleet.use(ctx, id, use)
}

func (d *decider) decide(ctx context.Context, out io.Writer, box *client.Sandbox, waiting []control.ApprovalRequest, id string) error {
	i := slices.IndexFunc(waiting, func(r control.ApprovalRequest) bool { return r.ID() == id })
	if i < 0 {
		return approval.NotWaiting(id)
	}
	key, err := loadKey(d.keyFile)
	if err != nil {
		return err
	}
	decision, err := waiting[i].Decide(d.approve, key)
	if err != nil {
		return err
	}
	if err := box.Decide(ctx, decision); err != nil {
		return err
	}
	verb := "Denied"
	if d.approve {
		verb = "Approved"
	}
	fmt.Fprintln(out, verb, requestLine(waiting[i]))
	return nil
}

func requestLine(r control.ApprovalRequest) string {
	return printable.String(strings.Join(r.Methods, " as ") + " " + r.URL)
}

// A namedRequest has the ID by which it is decided.
type namedRequest struct {
	ID string `json:"id"`
	control.ApprovalRequest
}

func withIDs(waiting []control.ApprovalRequest) (named []namedRequest) {
	for _, r := range waiting {
		named = append(named, namedRequest{r.ID(), r})
	}
	return named
}

// showWaiting marks each line of a body, so that none can pass for Paddock's own.
func showWaiting(out io.Writer, waiting []control.ApprovalRequest) {
	if len(waiting) == 0 {
		say("no request is waiting")
	}
	for _, r := range waiting {
		fmt.Fprintf(out, "%s  %s\n", r.ID(), requestLine(r))
		fmt.Fprintln(out, printable.String(fmt.Sprintf("  from %s, with credential %s", r.Task, r.Credential)))
		fmt.Fprintln(out, printable.String(fmt.Sprintf("  for %s to decide by %s", strings.Join(r.Approvers, " or "), r.Deadline.Format(time.RFC3339))))
		for line := range strings.Lines(string(r.Body)) {
			fmt.Fprintln(out, "  |", printable.String(strings.TrimRight(line, "\r\n")))
		}
		if r.Partial {
			fmt.Fprintln(out, "  The body goes on. The rest cannot be shown, and could be anything.")
		}
	}
}

// loadKey returns a signer for a private key, or the agent's for a locked or public one.
func loadKey(path string) (ssh.Signer, error) {
	if path == "" {
		return nil, errors.New("a decision must be signed: add --key with your SSH key, such as ~/.ssh/id_ed25519")
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	file, err := io.ReadAll(io.LimitReader(f, maxKeyFile))
	if err != nil {
		return nil, err
	}
	signer, err := ssh.ParsePrivateKey(file)
	if err == nil {
		return signer, nil
	}
	public, _, _, _, _ := ssh.ParseAuthorizedKey(file)
	if locked, ok := errors.AsType[*ssh.PassphraseMissingError](err); ok {
		public = locked.PublicKey
	}
	if public == nil {
		return nil, fmt.Errorf("%s is not an SSH key: make one with `ssh-keygen -t ed25519`", path)
	}

	conn, err := net.Dial("unix", os.Getenv("SSH_AUTH_SOCK")) // in use until the program ends
	if err != nil {
		return nil, fmt.Errorf("%s needs an SSH agent, and SSH_AUTH_SOCK names none: %w", path, err)
	}
	signers, err := agent.NewClient(conn).Signers()
	for _, signer := range signers {
		if bytes.Equal(signer.PublicKey().Marshal(), public.Marshal()) {
			return signer, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("the SSH agent does not hold %s: add it with ssh-add", path), err)
}
