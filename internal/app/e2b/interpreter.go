package e2b

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

// The code interpreter is a server in the sandbox, from package templates or of the operator's own.

const (
	// interpreterPort runs what it is sent, and so is never public.
	interpreterPort = 49999
	// interpreterStart is how long a template's command has to open that port, since the SDKs do
	// not try again. It is asked every interpreterPoll.
	interpreterStart = time.Minute
	interpreterPoll  = 50 * time.Millisecond
	// headerEnv gives it the sandbox's envVars, which came after it started.
	headerEnv = "Paddock-Env"
)

// encodeEnv returns JSON in base64, in pieces that are short enough for a header each.
func encodeEnv(env map[string]string) (pieces []string) {
	if len(env) == 0 {
		return nil
	}
	encoded, _ := json.Marshal(env) // strings cannot fail
	for piece := range slices.Chunk(encoded, 3<<10) {
		pieces = append(pieces, base64.StdEncoding.EncodeToString(piece))
	}
	return pieces
}

// mayBeStarting reports whether the sandbox has a command, which started only a moment ago.
func (s *sandbox) mayBeStarting(ctx context.Context) bool {
	d, err := s.Describe(ctx)
	return err == nil && !slices.Contains(d.Plan.Command, interact.Idle) && time.Since(d.StartedAt) < interpreterStart
}
