package gateway

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/gateway/usage"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A conversation follows the messages on a WebSocket to a model, and has each response reserved
// and settled as a request of its own. It knows OpenAI's Responses and Realtime, and Gemini's Live.
type conversation struct {
	*gateway
	endpoint usage.Endpoint
	upgrade  proto.Request

	mu    sync.Mutex
	turns []*turn // oldest first
	// A realtime session keeps what it was told: history is its size at the last response,
	// in tokens, and unread the bytes that were sent since.
	history, unread int
	model           string // the one that was last named
	ended           bool
}

// A turn is one response that has a reservation.
type turn struct {
	grant
	lane string
	// speculative is set while nothing has asked for the response, which the upstream may
	// start by itself, as when it hears a pause.
	speculative bool
	begun       bool
	id          string
}

// begin notes that the upstream has started the response.
func (t *turn) begin(id string) {
	if t.speculative {
		t.report(proto.Report{Usage: summary.ModelUsage{Estimated: true}, More: true})
	}
	t.begun, t.speculative, t.id = true, false, id
}

// passive begin the types of the messages that never start a response.
var passive = []string{"session.update", "conversation.item.", "response.cancel", "input_audio_buffer.clear", "output_audio_buffer.clear"}

// needs returns the reservation that must be granted before a message of the workload goes on, or
// nil if it needs none.
func (c *conversation) needs(message *usage.Request, size int) (*turn, summary.ModelUsage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	earlier := c.history + c.unread
	if c.endpoint.Responses {
		earlier = c.responses.tokensOf(message.Previous)
	}
	c.unread += size
	c.model = cmp.Or(message.Model, c.model)

	readable := message.Readable()
	if readable && slices.ContainsFunc(passive, func(start string) bool { return strings.HasPrefix(message.Type, start) }) {
		return nil, summary.ModelUsage{}
	}
	if readable && message.Type != "response.create" {
		if len(c.turns) > 0 {
			return nil, summary.ModelUsage{}
		}
		return &turn{speculative: true}, message.Bound(size, earlier)
	}
	if i := slices.IndexFunc(c.turns, func(t *turn) bool { return t.speculative }); i >= 0 {
		c.remove(c.turns[i]).report(proto.Report{Withdrawn: true}) // or the new turn would wait for it
	}
	return &turn{lane: message.Lane}, message.Bound(size, earlier)
}

// open asks the supervisor for a turn, which may wait for other requests to be settled.
func (c *conversation) open(ctx context.Context, t *turn, reserve summary.ModelUsage) error {
	if !c.requests.TryAcquire(1) {
		return c.deny(ctx, c.upgrade.Target, plan.DenyGatewayLimit, "the sandbox has %d requests in progress, which is the limit; wait for some to end", maxRequests)
	}
	req := c.upgrade
	req.Turn, req.Begun, req.Reserve = true, t.begun, reserve
	_, granted, err := c.streams.ask(ctx, req)
	if err != nil {
		c.requests.Release(1)
		return err
	}
	t.grant = *granted
	if t.speculative {
		t.report(proto.Report{More: true}) // so that it costs nothing if the sandbox ends now
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.turns = append(c.turns, t)
	if c.ended {
		c.abandon(t)
		return context.Canceled
	}
	return nil
}

// remove forgets a turn, whose last report the caller must send. The caller holds c.mu.
func (c *conversation) remove(t *turn) *turn {
	c.turns = slices.DeleteFunc(c.turns, func(other *turn) bool { return other == t })
	c.requests.Release(1)
	return t
}

// find returns the oldest turn that matches, or nil. The caller holds c.mu.
func (c *conversation) find(matches func(*turn) bool) *turn {
	if i := slices.IndexFunc(c.turns, matches); i >= 0 {
		return c.turns[i]
	}
	return nil
}

// received takes a message of the upstream. After an error the socket must be closed.
func (c *conversation) received(ctx context.Context, message *usage.Meter) error {
	message.End()
	used := message.Usage()
	matched := c.match(message, used)
	if matched {
		return nil
	}
	// The upstream has started a response, or has charged for something, that nobody asked for.
	reserve := used
	if used.Estimated {
		reserve = usage.NewRequest(c.endpoint).Bound(0, 0)
	}
	t := &turn{begun: true, lane: message.Lane, id: message.ID}
	if err := c.open(ctx, t, reserve); err != nil || used.Estimated {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if slices.Contains(c.turns, t) {
		c.settle(t, used)
	}
	return nil
}

// match applies a message to the turn that it is about. It reports false if the message needs a turn that is not there.
func (c *conversation) match(message *usage.Meter, used summary.ModelUsage) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.model = cmp.Or(used.Model, c.model)
	waiting := c.find(func(t *turn) bool { return !t.begun && (t.lane == message.Lane || t.speculative) })
	switch over := message.Status != "" && !message.Running(); {
	case message.Type == "response.created", message.Type == "" && message.Generated && c.find(func(t *turn) bool { return t.begun }) == nil:
		if waiting != nil {
			waiting.begin(message.ID)
		}
		return waiting != nil
	case message.Type == "error":
		running := c.find(func(t *turn) bool { return t.begun && t.lane == message.Lane })
		if waiting != nil && !waiting.speculative {
			c.remove(waiting).report(proto.Report{Status: http.StatusBadRequest})
		} else if running != nil && c.endpoint.Responses { // nothing more will come of it
			c.abandon(running)
		}
	case strings.HasSuffix(message.Type, "transcription.completed"):
		return used.Estimated || used.Tokens() == 0
	case over && message.ID != "", !used.Estimated:
		t := c.find(func(t *turn) bool { return t.begun && t.id == message.ID })
		if t == nil {
			t = waiting
		}
		if t == nil {
			return used.Estimated || used.Tokens() == 0
		}
		c.responses.remember(message)
		c.history, c.unread = max(c.history, used.Tokens()), 0
		c.settle(t, used)
	}
	return true
}

// settle ends a turn. The caller holds c.mu.
func (c *conversation) settle(t *turn, used summary.ModelUsage) {
	used.Model = cmp.Or(used.Model, c.model)
	c.remove(t).report(proto.Report{Status: http.StatusOK, Usage: used})
}

// abandon ends a turn whose usage will never come. The caller holds c.mu.
func (c *conversation) abandon(t *turn) {
	if t.speculative {
		c.remove(t).report(proto.Report{Withdrawn: true})
		return
	}
	c.settle(t, summary.ModelUsage{Estimated: true})
}

// end abandons the turns that are open, and any that open later.
func (c *conversation) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	for len(c.turns) > 0 {
		c.abandon(c.turns[0])
	}
}
