package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// The statuses of a build.
const (
	statusWaiting  = "waiting"
	statusBuilding = "building"
	statusReady    = "ready"
	statusError    = "error"
)

// The steps that have no number.
const (
	stepBase     = "base"
	stepFinalize = "finalize"
)

const (
	// maxLogSize bounds the output that a build's log keeps. The lines about its steps go on.
	maxLogSize = 1 << 20
	maxLogLine = 4 << 10
	// entrySize is what an entry costs besides its message.
	entrySize = 64
	// tailLines is how many of its last lines a failure comes with, even after maxLogSize.
	tailLines = 20
)

type buildEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
	Step      string    `json:"step,omitempty"`
}

type buildReason struct {
	Message string       `json:"message"`
	Step    string       `json:"step,omitempty"`
	Entries []buildEntry `json:"logEntries"`
}

// A buildLog is what has become of a build. It is an io.Writer for the output of commands.
type buildLog struct {
	mu      sync.Mutex
	state   string // empty while it waits
	step    string
	entries []buildEntry
	tail    []buildEntry
	partial string // a line that has not ended
	written int
	reason  *buildReason
}

func (l *buildLog) status() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return cmp.Or(l.state, statusWaiting)
}

func (l *buildLog) isOpen() bool {
	return slices.Contains([]string{statusWaiting, statusBuilding}, l.status())
}

// begin reports whether the build was still waiting.
func (l *buildLog) begin() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	waiting := l.state == ""
	l.state = cmp.Or(l.state, statusBuilding)
	return waiting
}

func (l *buildLog) enter(step string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	l.step, l.tail = step, nil
}

func (l *buildLog) end(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	l.state = statusReady
	if errors.Is(err, context.Canceled) {
		err = errShuttingDown
	}
	if err != nil {
		l.state, l.reason = statusError, &buildReason{printable.Lines(err.Error()), l.step, append([]buildEntry{}, l.tail...)}
		l.entries = append(l.entries, l.entry("error", l.reason.Message))
	}
}

func (l *buildLog) entry(level, message string) buildEntry {
	return buildEntry{time.Now().UTC(), level, message, l.step}
}

func (l *buildLog) say(line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	l.entries = append(l.entries, l.entry("info", printable.Lines(line)))
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for line := range strings.Lines(string(p)) {
		l.partial += line[:min(len(line), maxLogLine)]
		if strings.HasSuffix(line, "\n") || len(l.partial) >= maxLogLine {
			l.endLine()
		}
	}
	return len(p), nil
}

func (l *buildLog) endLine() {
	if l.partial == "" {
		return
	}
	e := l.entry("info", printable.Lines(strings.ReplaceAll(strings.TrimRight(l.partial, "\r\n"), "\t", "    ")))
	l.partial, l.tail = "", append(l.tail[max(0, len(l.tail)-tailLines+1):], e)
	if l.written > maxLogSize {
		return
	}
	l.entries = append(l.entries, e)
	l.written += len(e.Message) + entrySize
	if l.written > maxLogSize {
		l.entries = append(l.entries, l.entry("warn", fmt.Sprintf("the log has reached its limit of %d MiB, and leaves out the commands' output from here", maxLogSize>>20)))
	}
}

// buildStatus answers a poll. Of a build that another server made, it knows only that it is ready.
func (s *Server) buildStatus(c *call) error {
	const maxEntries = 100
	offset, err := strconv.Atoi(cmp.Or(c.URL.Query().Get("logsOffset"), "0"))
	if err != nil || offset < 0 {
		return invalid("logsOffset takes a number of entries")
	}
	id, log := c.PathValue("build"), &buildLog{state: statusReady}
	if b, err := s.findBuild(c); err == nil {
		log = &b.buildLog
	} else if len(s.builtTags(c.Context(), c.key, func(t builtTag) bool { return slices.Contains(t.Builds, id) })) == 0 {
		return err
	}
	log.mu.Lock()
	unseen := log.entries[min(offset, len(log.entries)):]
	reply := map[string]any{
		"templateID": c.PathValue("id"), "buildID": id, "status": cmp.Or(log.state, statusWaiting),
		"logs": []string{}, "logEntries": append([]buildEntry{}, unseen[:min(len(unseen), maxEntries)]...),
	}
	if log.reason != nil {
		reply["reason"] = log.reason
	}
	log.mu.Unlock()
	return c.reply(http.StatusOK, reply)
}
