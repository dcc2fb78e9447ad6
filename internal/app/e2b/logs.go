package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// maxLogEvents is the most events in one answer, and the default.
const maxLogEvents = 1000

var logLevels = []string{"debug", "info", "warn", "error"}

// detailTypes are the events of which a busy sandbox has many.
var detailTypes = []record.Type{
	record.TypeExec, record.TypeExit, record.TypeFile, record.TypeSocket, record.TypeSyscall, record.TypeCounts,
	record.TypeDNS, record.TypeClose, record.TypeUsage, record.TypeRepeat,
}

// A logEvent is an event of a sandbox's audit log, as an entry of E2B's logs.
type logEvent struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

func levelOf(e record.Event) string {
	switch {
	case e.Type == record.TypeTripwire || e.Type == record.TypeLost:
		return "error"
	case e.Verdict == record.Deny || e.Type == record.TypeLimit:
		return "warn"
	case slices.Contains(detailTypes, e.Type):
		return "debug"
	}
	return "info"
}

// logs answers in the older form, which has each event also as a line of JSON.
func (s *Server) logs(c *call) error {
	events, err := s.readLog(c, "start")
	if err != nil {
		return err
	}
	lines := make([]map[string]any, len(events))
	for i, e := range events {
		line, _ := json.Marshal(map[string]string{"level": e.Level, "logger": e.Fields["logger"], "message": e.Message}) // strings cannot fail
		lines[i] = map[string]any{"timestamp": e.Timestamp, "line": string(line)}
	}
	return c.reply(http.StatusOK, map[string]any{"logs": lines, "logEntries": events})
}

func (s *Server) logsV2(c *call) error {
	events, err := s.readLog(c, "cursor")
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, map[string]any{"logs": events})
}

// A logQuery chooses events, from a time on in either direction.
type logQuery struct {
	from     int64 // in milliseconds since 1970
	backward bool
	limit    int
	levels   []string
	search   string
}

func logQueryOf(c *call, fromName string) (q logQuery, err error) {
	query := c.URL.Query()
	if err := onlyParameters(query, fromName, "limit", "direction", "level", "search"); err != nil {
		return q, err
	}
	q.search, q.backward = query.Get("search"), query.Get("direction") == "backward"
	if !slices.Contains([]string{"", "forward", "backward"}, query.Get("direction")) {
		return q, invalid("direction takes forward or backward")
	}
	if q.backward {
		q.from = math.MaxInt64
	}
	if query.Has(fromName) {
		q.from, err = strconv.ParseInt(query.Get(fromName), 10, 64)
		if err != nil {
			return q, invalid("%s takes milliseconds since 1970", fromName)
		}
	}
	q.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxLogEvents)))
	if err != nil || q.limit < 0 || q.limit > maxLogEvents {
		return q, invalid("limit takes a number from 0 to %d", maxLogEvents)
	}
	least := slices.Index(logLevels, cmp.Or(query.Get("level"), logLevels[0]))
	if least < 0 {
		return q, invalid("level takes one of %s", strings.Join(logLevels, ", "))
	}
	q.levels = logLevels[least:]
	return q, nil
}

func (q logQuery) matches(e logEvent) bool {
	at := e.Timestamp.UnixMilli()
	inRange := q.backward && at <= q.from || !q.backward && at >= q.from
	return inRange && slices.Contains(q.levels, e.Level) && strings.Contains(e.Message, q.search)
}

var errEnoughEvents = errors.New("the answer is full")

// readLog returns the events that a call asks for. The parameter fromName has its starting time.
func (s *Server) readLog(c *call, fromName string) ([]logEvent, error) {
	q, err := logQueryOf(c, fromName)
	if err != nil {
		return nil, err
	}
	files, _, err := s.findRecord(c)
	if err != nil {
		return nil, err
	}
	events := []logEvent{}
	err = new(record.Cursor).Advance(files, func(e record.Event, _ []byte) error {
		if !q.backward && len(events) == q.limit {
			return errEnoughEvents
		}
		if event := (logEvent{e.Time, levelOf(e), e.Summary(), map[string]string{"logger": string(e.Type)}}); q.matches(event) {
			events = append(events, event)
			events = events[max(0, len(events)-q.limit):]
		}
		return c.Context().Err()
	})
	if err != nil && !errors.Is(err, errEnoughEvents) {
		return nil, err
	}
	if q.backward {
		slices.Reverse(events)
	}
	return events, nil
}
